#pragma once

#include <shardlib/device/cpu.hpp>
#include <shardlib/kernels/scale.hpp>
#include <shardlib/tensor/cast.hpp>

#include <algorithm>
#include <cstring>

namespace shardlib::detail {

SHARDLIB_BODY void require_cast_target(DType dtype) {
  if (is_floating(dtype)) return;
  throw UsageError("cannot cast to ", dtype, ". Use float32, bfloat16, float16 or float64.");
}

SHARDLIB_BODY float narrow_to_float(double value, Rounding rounding) {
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

SHARDLIB_BODY double widen_to_double(float value) {
  std::uint64_t const bits = bit_cast<std::uint32_t>(value);
  if ((bits & 0x7f800000U) != 0) return value;
  double const subnormal = static_cast<double>(bits & 0x7fffffU) * 0x1p-149;
  return bit_cast<double>(bit_cast<std::uint64_t>(subnormal) | (bits >> 31 << 63));
}

template <class To, class From>
void cast_elements(void const* from, void* to, Index count) {
  auto const* in = static_cast<std::byte const*>(from);
  auto* out = static_cast<std::byte*>(to);
  for (Index i = 0; i < count; ++i, in += sizeof(From), out += sizeof(To)) {
    From value;
    std::memcpy(&value, in, sizeof(value));
    To const result = cast_element<To>(value);
    std::memcpy(out, &result, sizeof(result));
  }
}

SHARDLIB_BODY void cast(void const* from, DType from_dtype, void* to, DType to_dtype, Index count,
                        void const* upcoming) {
  if (from_dtype == to_dtype) return Cpu::copy(to, from, bytes_of(count, to_dtype), {});
  if (from_dtype == DType::float64) {
    with_training_type(to_dtype,
                       [&](auto type) { cast_elements<decltype(type), double>(from, to, count); });
  } else if (to_dtype == DType::float64) {
    with_training_type(from_dtype,
                       [&](auto type) { cast_elements<double, decltype(type)>(from, to, count); });
  } else {
    for_each_pack(
        Cpu::StreamRef{}, count,
        Convert{{const_cast<void*>(from), from_dtype}, {to, to_dtype}, nullptr, upcoming});
  }
}

}  // namespace shardlib::detail
