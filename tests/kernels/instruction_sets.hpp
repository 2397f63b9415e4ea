#pragma once

#include <shardlib/device/cpu.hpp>

#include <random>
#include <vector>

#include "support/checks.hpp"

namespace test::simd {

using sl::Index;
using CpuStream = sl::Cpu::StreamRef;

/// Odd, so that every loop has a tail.
inline constexpr Index odd_count = 1013;

inline std::vector<float> noise(unsigned seed, Index count = odd_count) {
  std::mt19937 random{seed};
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(random() % 200001) / 1e5F - 1;
  return values;
}

template <class T>
std::vector<T> noise_of(unsigned seed, Index count = odd_count) {
  std::vector<float> const values = noise(seed, count);
  return std::vector<T>(values.begin(), values.end());
}

/// `run(stream)` returns a vector, which must have the same bits on each instruction set.
template <class Run>
void check_paths_agree(Run run) {
  auto const scalar = run(CpuStream{sl::Simd::scalar});
  for (sl::Simd const simd : {sl::Simd::portable, sl::Simd::avx2, sl::Simd::avx512}) {
    CAPTURE(static_cast<int>(simd));
    if (simd <= sl::best_simd()) CHECK(test::same_bits(run(CpuStream{simd}), scalar));
  }
}

}  // namespace test::simd
