#pragma once

#include <shardlib/core/lanes.hpp>

#include <cstdint>

// A float of 4 exponent bits and 3 mantissa bits, with a bias of 15.

namespace shardlib::detail {

/// Read as E4M3, whose bias is 7, the same bits are this much larger.
inline constexpr float fp8_to_e4m3 = 256;
inline constexpr float largest_fp8 = 0.9375F;
/// On the wire, the top exponent stands for what is not finite.
inline constexpr std::uint32_t fp8_not_finite = 0x78;

/// Adding this to a subnormal's magnitude leaves its steps of 2^-17 in the low bits.
inline constexpr float fp8_subnormal_bias = 64;

/// The code of a finite value that does not round past the largest, given its magnitude plus that
/// bias. Like `from_finite_fp8` it has no branch, so that a loop of these is vectorised.
SHARDLIB_INLINE std::uint32_t fp8_code(float value, float biased_magnitude) {
  auto const bits = bit_cast<std::uint32_t>(value);
  std::uint32_t const magnitude = bits & 0x7fffffffU;
  std::uint32_t const subnormal = bit_cast<std::uint32_t>(biased_magnitude) & 0xfU;
  std::uint32_t const normal =
      (magnitude - ((127U - 15) << 23) + 0x7ffffU + (magnitude >> 20 & 1)) >> 20;
  return bits >> 31 << 7 | (magnitude < (127U - 14) << 23 ? subnormal : normal);
}

SHARDLIB_INLINE float from_finite_fp8(std::uint32_t byte) {
  std::uint32_t const code = byte & 0x7fU;
  auto const subnormal =
      bit_cast<std::uint32_t>(static_cast<float>(static_cast<int>(code)) * 0x1p-17F);
  std::uint32_t const normal = (code << 20) + ((127U - 15) << 23);
  std::uint32_t const is_subnormal = code < 8 ? ~0U : 0;
  return bit_cast<float>(byte >> 7 << 31 | (subnormal & is_subnormal) | (normal & ~is_subnormal));
}

SHARDLIB_INLINE float from_fp8(std::uint32_t byte) {
  std::uint32_t const has_top_exponent = ((byte & fp8_not_finite) + 8) >> 7;
  std::uint32_t const nan = (0U - has_top_exponent) & 0x7fc00000U;
  return bit_cast<float>(bit_cast<std::uint32_t>(from_finite_fp8(byte)) | nan);
}

}  // namespace shardlib::detail
