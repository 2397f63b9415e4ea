#pragma once

#include <shardlib/core/dtype.hpp>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

// Converts host arrays among the floating dtypes, rounding once, to nearest even. It works on the
// bits, so a flush-to-zero mode cannot change the result.

namespace shardlib::detail {

constexpr bool is_floating(DType dtype) {
  return is_training_dtype(dtype) || dtype == DType::float64;
}

constexpr bool can_cast(DType from, DType to) {
  return from == to || (is_floating(from) && is_floating(to));
}

/// Why `can_cast` refuses, for messages.
inline constexpr std::string_view casting_rule = "Only F32, BF16, F16 and F64 convert";

inline void require_cast_target(DType dtype) {
  if (is_floating(dtype)) return;
  throw UsageError("cannot cast to ", dtype, ". Use float32, bfloat16, float16 or float64.");
}

/// Rounding to odd keeps the fact that bits were lost, so a second rounding is still correct.
enum class Rounding : std::uint8_t { nearest_even, odd };

inline float narrow_to_float(double value, Rounding rounding) {
  constexpr std::uint64_t one = 1;
  auto const bits = bit_cast<std::uint64_t>(value);
  auto const with_sign = [&](std::uint64_t magnitude) {
    return bit_cast<float>(static_cast<std::uint32_t>((bits >> 63 << 31) | magnitude));
  };
  auto const stored_exponent = static_cast<int>((bits >> 52) & 0x7ffU);
  std::uint64_t const fraction = bits & ((one << 52) - 1);
  if (stored_exponent == 0x7ff && fraction != 0) return with_sign(0x7fc00000U | (fraction >> 29));
  int const exponent = stored_exponent - 1023 + 127;
  if (exponent >= 255) return with_sign(0x7f800000U);

  std::uint64_t const significand = stored_exponent == 0 ? fraction : fraction | (one << 52);
  int const shift = std::clamp(30 - exponent, 29, 63);
  std::uint64_t const lost = significand & ((one << shift) - 1);
  std::uint64_t const kept =
      (static_cast<std::uint64_t>(std::max(exponent - 1, 0)) << 23) + (significand >> shift);
  if (rounding == Rounding::odd) return with_sign(lost == 0 ? kept : kept | 1U);
  return with_sign(lost + (kept & 1U) > one << (shift - 1) ? kept + 1 : kept);
}

inline double widen_to_double(float value) {
  std::uint64_t const bits = bit_cast<std::uint32_t>(value);
  if ((bits & 0x7f800000U) != 0) return value;
  double const subnormal = static_cast<double>(bits & 0x7fffffU) * 0x1p-149;
  return bit_cast<double>(bit_cast<std::uint64_t>(subnormal) | (bits >> 31 << 63));
}

template <class To, class From>
To cast_element(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (std::is_same_v<From, double>) {
    return To{narrow_to_float(value, sizeof(To) == 4 ? Rounding::nearest_even : Rounding::odd)};
  } else if constexpr (std::is_same_v<To, double>) {
    return widen_to_double(value);
  } else {
    return To{static_cast<float>(value)};
  }
}

template <class Visit>
void with_floating_type(DType dtype, Visit visit) {
  if (dtype == DType::float32) return visit(float{});
  if (dtype == DType::bfloat16) return visit(bf16{});
  if (dtype == DType::float16) return visit(fp16{});
  return visit(double{});
}

/// The arrays need no alignment.
/// @pre Both dtypes are floating.
inline void cast(void const* from, DType from_dtype, void* to, DType to_dtype, Index count) {
  with_floating_type(from_dtype, [&](auto from_type) {
    with_floating_type(to_dtype, [&](auto to_type) {
      auto const* in = static_cast<std::byte const*>(from);
      auto* out = static_cast<std::byte*>(to);
      for (Index i = 0; i < count; ++i, in += sizeof(from_type), out += sizeof(to_type)) {
        decltype(from_type) value;
        std::memcpy(&value, in, sizeof(value));
        auto const result = cast_element<decltype(to_type)>(value);
        std::memcpy(out, &result, sizeof(result));
      }
    });
  });
}

}  // namespace shardlib::detail
