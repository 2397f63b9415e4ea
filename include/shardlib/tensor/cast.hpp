#pragma once

#include <shardlib/core/dtype.hpp>

#include <cstdint>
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

void require_cast_target(DType dtype);

/// Rounding to odd keeps the fact that bits were lost, so a second rounding is still correct.
enum class Rounding : std::uint8_t { nearest_even, odd };

float narrow_to_float(double value, Rounding rounding);
double widen_to_double(float value);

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

/// Converts `count` elements, or copies them if the dtypes are equal. `upcoming` is as in
/// `Convert`.
/// @pre `can_cast`, and each array is aligned for its elements.
void cast(void const* from, DType from_dtype, void* to, DType to_dtype, Index count,
          void const* upcoming = nullptr);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/tensor/cast.ipp>
#endif
