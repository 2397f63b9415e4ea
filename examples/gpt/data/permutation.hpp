#pragma once

#include <shardlib/core/random.hpp>

#include <bit>
#include <cstdint>
#include <utility>

namespace gpt {

/// Where a random permutation of [0, size) sends `index`. It needs no table: a Feistel network
/// permutes a power of four, and is applied until the result is in range.
inline sl::Index permute(sl::RandomKey key, sl::Index size, sl::Index index) {
  constexpr int rounds = 8;
  auto const half_bits = (std::bit_width(static_cast<std::uint64_t>(size)) + 1) / 2;
  sl::Index const mask = (sl::Index{1} << half_bits) - 1;
  do {
    sl::Index left = index >> half_bits;
    sl::Index right = index & mask;
    for (int round = 0; round < rounds; ++round) {
      auto const noise = static_cast<sl::Index>(key.bits(right * rounds + round) & mask);
      left = std::exchange(right, left ^ noise);
    }
    index = left << half_bits | right;
  } while (index >= size);
  return index;
}

}  // namespace gpt
