#pragma once

#include <shardlib/core/lanes.hpp>

#include <cstdint>

// MX4: E2M1 floats, whose magnitudes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6, under a shared power of
// two. The codes have no branch, so that a loop of them is vectorised.

namespace shardlib::detail {

/// Rounds to nearest, ties to even, and saturates.
SHARDLIB_INLINE std::uint32_t to_fp4(float value) {
  float const size = ::fabsf(value);
  int const code = int{size > 0.25F} + int{size >= 0.75F} + int{size > 1.25F} + int{size >= 1.75F} +
                   int{size > 2.5F} + int{size >= 3.5F} + int{size > 5};
  return bit_cast<std::uint32_t>(value) >> 31 << 3 | static_cast<std::uint32_t>(code);
}

SHARDLIB_INLINE float from_fp4(std::uint32_t code) {
  constexpr std::uint32_t halves_of_each_code = 0xc8643210U;
  auto const halves = static_cast<int>(halves_of_each_code >> 4 * (code & 7U) & 0xfU);
  return bit_cast<float>(code >> 3 << 31 | bit_cast<std::uint32_t>(static_cast<float>(halves) / 2));
}

/// The shared exponent that stands for a group that is not finite.
inline constexpr std::uint32_t mx4_not_finite = 0xff;

/// The exponent of a group's scale, with a bias of 127, given its largest magnitude. As in FBGEMM,
/// that is rounded to one mantissa bit first, so saturation takes at most a seventh of it. The
/// scale and its inverse are normal, and six times the scale is finite.
SHARDLIB_INLINE std::uint32_t mx4_exponent(float peak) {
  if (!is_finite(peak)) return mx4_not_finite;
  std::uint32_t const rounded = (bit_cast<std::uint32_t>(peak) + 0x1fffffU) >> 23;
  return (rounded < 3 ? 3 : rounded > 254 ? 254 : rounded) - 2;
}

SHARDLIB_INLINE float mx4_scale(std::uint32_t exponent) {
  return bit_cast<float>(exponent == mx4_not_finite ? 0x7fc00000U : exponent << 23);
}

}  // namespace shardlib::detail
