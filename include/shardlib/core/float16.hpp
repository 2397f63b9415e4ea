#pragma once

#include <shardlib/core/config.hpp>

#include <cstdint>

// On the host, conversions use integers alone, so fast-math flags and flush-to-zero modes cannot
// change them.

namespace shardlib {
namespace detail {

/// Rounds fp32 bits to the nearest bf16, ties to even, and leaves it in the low half. A NaN stays
/// one. `Bits` is a 32-bit word or a vector of them, which is why there is no comparison.
template <class Bits>
SHARDLIB_INLINE void round_to_bf16(Bits& bits) {
  Bits const is_nan = 0U - ((0x7f800000U - (bits & 0x7fffffffU)) >> 31);
  Bits const rounded = bits + 0x7fffU + ((bits >> 16) & 1U);
  bits = ((rounded & ~is_nan) | ((bits | 0x00400000U) & is_nan)) >> 16;
}

/// Clears `low_bits` of finite fp32 bits, rounding up or down with the chances that make it
/// unbiased. The choice follows from the bits, the element's position and the key.
template <class Bits>
SHARDLIB_INLINE void dither_bits(Bits& bits, std::uint32_t low_bits, Bits const& position,
                                 std::uint32_t key) {
  Bits noise = (position * 0x9e3779b1U + key * 0x632be5abU) ^ bits;
  noise = (noise ^ noise >> 16) * 0x7feb352dU;
  noise = (noise ^ noise >> 15) * 0x846ca68bU;
  Bits const dropped = (0U - (((bits & 0x7fffffffU) - 0x7f800000U) >> 31)) & low_bits;
  bits = (bits + (noise >> 16 & dropped)) & ~dropped;
}

SHARDLIB_INLINE std::uint32_t shift_right_to_nearest_even(std::uint32_t value, std::uint32_t by) {
  return (value + (1U << (by - 1)) - 1 + ((value >> by) & 1U)) >> by;
}

SHARDLIB_INLINE std::uint32_t round_to_fp16(std::uint32_t bits) {
#ifdef __CUDA_ARCH__
  std::uint16_t half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(bit_cast<float>(bits)));
  return half;
#else
  std::uint32_t const sign = (bits >> 16) & 0x8000U;
  std::uint32_t const magnitude = bits & 0x7fffffffU;
  std::uint32_t const exponent = magnitude >> 23;
  if (magnitude > 0x7f800000U) return sign | 0x7e00U | ((magnitude >> 13) & 0x3ffU);
  if (exponent >= 127 + 16) return sign | 0x7c00U;
  if (exponent >= 127 - 14) {  // a carry out of the fraction may rightly reach infinity
    return sign | shift_right_to_nearest_even(magnitude - ((127U - 15U) << 23), 13);
  }
  if (exponent < 127 - 25) return sign;
  return sign | shift_right_to_nearest_even((magnitude & 0x7fffffU) | 0x800000U, 126 - exponent);
#endif
}

SHARDLIB_INLINE std::uint32_t widen_fp16(std::uint32_t bits) {
#ifdef __CUDA_ARCH__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(static_cast<std::uint16_t>(bits)));
  return bit_cast<std::uint32_t>(wide);
#else
  std::uint32_t const sign = (bits & 0x8000U) << 16;
  std::uint32_t const magnitude = bits & 0x7fffU;
  if (magnitude > 0x7c00U) return sign | 0x7fc00000U | (magnitude << 13);
  if (magnitude == 0x7c00U) return sign | 0x7f800000U;
  if (magnitude >= 0x400U) return sign | ((magnitude << 13) + ((127U - 15U) << 23));
  if (magnitude == 0) return sign;
  return sign | (bit_cast<std::uint32_t>(static_cast<float>(magnitude)) - (24U << 23));
#endif
}

}  // namespace detail

/// A bfloat16 in memory. Arithmetic is done in float.
struct bf16 {
  std::uint16_t bits;  ///< The upper half of a float's. Uninitialised by default.

  bf16() = default;
  /// Rounds to nearest, ties to even. A NaN stays one.
  SHARDLIB_INLINE explicit bf16(float value) {
    auto word = detail::bit_cast<std::uint32_t>(value);
    detail::round_to_bf16(word);
    bits = static_cast<std::uint16_t>(word);
  }
  /// Exact.
  SHARDLIB_INLINE operator float() const {
    return detail::bit_cast<float>(static_cast<std::uint32_t>(bits) << 16);
  }
};

/// An IEEE binary16 in memory. Arithmetic is done in float.
struct fp16 {
  std::uint16_t bits;  ///< Uninitialised by default.

  fp16() = default;
  /// Rounds to nearest, ties to even. What is too large becomes infinite, and a NaN stays one.
  SHARDLIB_INLINE explicit fp16(float value)
      : bits{static_cast<std::uint16_t>(
            detail::round_to_fp16(detail::bit_cast<std::uint32_t>(value)))} {}
  /// Exact, for subnormals too.
  SHARDLIB_INLINE operator float() const {
    return detail::bit_cast<float>(detail::widen_fp16(bits));
  }
};

/// Like std::isfinite, but it still works under -ffast-math.
SHARDLIB_INLINE bool is_finite(float value) {
  return (detail::bit_cast<std::uint32_t>(value) & 0x7f800000U) != 0x7f800000U;
}

/// The same, without narrowing to float.
SHARDLIB_INLINE bool is_finite(double value) {
  return ((detail::bit_cast<std::uint64_t>(value) >> 52) & 0x7ffU) != 0x7ffU;
}

}  // namespace shardlib
