#pragma once

#include <shardlib/core/lanes.hpp>

#include <cstdint>

// A float of 4 exponent bits and 3 mantissa bits, with a bias of 15.

namespace shardlib::detail {

/// Read as E4M3, whose bias is 7, the same bits are this much larger.
inline constexpr float fp8_to_e4m3 = 256;
inline constexpr float largest_fp8 = 0.9375F;

SHARDLIB_INLINE float saturated(float value, float limit) {
  return !is_finite(value) ? value : value > limit ? limit : value < -limit ? -limit : value;
}

/// Rounds to nearest, ties to even. The top exponent stands for what is not finite.
SHARDLIB_INLINE std::uint8_t to_fp8(float value) {
  if (!is_finite(value)) return 0x7f;
  std::uint32_t const bits = bit_cast<std::uint32_t>(saturated(value, largest_fp8));
  std::uint32_t const magnitude = bits & 0x7fffffffU;
  std::uint32_t const code =
      magnitude < (127U - 14) << 23  // subnormal: adding 64 leaves steps of 2^-17 in the low bits
          ? bit_cast<std::uint32_t>(ieee::add(bit_cast<float>(magnitude), 64)) & 0xfU
          : (magnitude - ((127U - 15) << 23) + 0x7ffffU + (magnitude >> 20 & 1)) >> 20;
  return static_cast<std::uint8_t>(bits >> 31 << 7 | code);
}

SHARDLIB_INLINE float from_fp8(std::uint8_t byte) {
  std::uint32_t const code = byte & 0x7fU;
  if (code >= 0x78) return bit_cast<float>(0x7fc00000U);
  float const magnitude = code < 8 ? static_cast<float>(code) * 0x1p-17F
                                   : bit_cast<float>((code << 20) + ((127U - 15) << 23));
  return (byte & 0x80) != 0 ? -magnitude : magnitude;
}

}  // namespace shardlib::detail
