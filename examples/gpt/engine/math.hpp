#pragma once

#include <shardlib/core/config.hpp>

#include <cstdint>
#include <cstring>

namespace gpt {

/// e^x to about one part in 10^7. Unlike the C library's, it vectorises. It is 0 below -60, which
/// keeps slow subnormal numbers out of what follows, and stops growing at 60. A NaN stays one.
SHARDLIB_INLINE float exponential(float x) {
  constexpr float limit = 60;
  constexpr float rounder = 0x1.8p23F;  // adding it leaves the nearest integer in the low bits
  float const capped = x > limit ? limit : x;
  float const shifted = capped * 1.44269504F + rounder;
  float const twos = shifted - rounder;
  float const r = capped - twos * 0.693359375F + twos * 2.12194440e-4F;  // ln 2, in two parts
  float const tail = 1.F / 6 + r * (1.F / 24 + r * (1.F / 120 + r * (1.F / 720)));
  float const series = 1 + r * (1 + r * (0.5F + r * tail));
  std::uint32_t bits = 0;
  ::memcpy(&bits, &shifted, sizeof(bits));
  bits = (bits + 127) << 23;
  float power_of_two = 0;
  ::memcpy(&power_of_two, &bits, sizeof(bits));
  float const result = series * power_of_two;
  return x < -limit ? 0 : result;
}

/// GPT-2's activation, x (1 + tanh u) / 2, written as x sigmoid(2u).
class Gelu {
 public:
  SHARDLIB_INLINE static float value(float x) { return x * gate(x); }

  SHARDLIB_INLINE static float slope(float x) {
    float const open = gate(x);
    return open + x * open * (1 - open) * (linear + 3 * cubic * x * x);
  }

 private:
  static constexpr float linear = 1.59576912F;  // 2 sqrt(2 / pi)
  static constexpr float cubic = linear * 0.044715F;

  SHARDLIB_INLINE static float gate(float x) {
    return 1 / (1 + exponential(-x * (linear + cubic * x * x)));
  }
};

}  // namespace gpt
