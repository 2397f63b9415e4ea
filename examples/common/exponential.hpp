#pragma once

#include <shardlib/core/config.hpp>

#include <cstdint>
#include <cstring>

namespace examples {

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

}  // namespace examples
