#pragma once

#include <shardlib/core/error.hpp>
#include <shardlib/core/float16.hpp>

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <tuple>
#include <type_traits>

namespace shardlib {

/// An element type, as a run-time value.
enum class DType : std::uint8_t {
  float32,
  bfloat16,
  float16,
  float64,
  int8,
  uint8,
  int16,
  uint16,
  int32,
  uint32,
  int64,
  uint64,
  boolean,
};

namespace detail {

/// The dtypes' names, in the order of `DType`.
inline constexpr std::array<std::string_view, 13> dtype_names{
    "float32", "bfloat16", "float16", "float64", "int8",   "uint8", "int16",
    "uint16",  "int32",    "uint32",  "int64",   "uint64", "bool"};

template <DType Value>
struct HasDType {
  static constexpr DType dtype = Value;
};

template <class T>
inline constexpr DType integer_dtype = [] {
  static_assert(sizeof(T) <= 8, "shardlib: no dtype is an integer of more than 64 bits");
  constexpr bool is_signed = std::is_signed_v<T>;
  if (sizeof(T) == 1) return is_signed ? DType::int8 : DType::uint8;
  if (sizeof(T) == 2) return is_signed ? DType::int16 : DType::uint16;
  if (sizeof(T) == 4) return is_signed ? DType::int32 : DType::uint32;
  return is_signed ? DType::int64 : DType::uint64;
}();

}  // namespace detail

/// Specialise this, with a `static constexpr DType dtype`, for a type of your own that has the
/// bits of one of the dtypes.
/// The library has done so for bool, std::byte, the integers, float, double, bf16 and fp16, and in
/// cuda.hpp for CUDA's 16-bit floats.
template <class T>
struct DTypeTraits {};

// clang-format off
template <> struct DTypeTraits<float> : detail::HasDType<DType::float32> {};
template <> struct DTypeTraits<bf16> : detail::HasDType<DType::bfloat16> {};
template <> struct DTypeTraits<fp16> : detail::HasDType<DType::float16> {};
template <> struct DTypeTraits<double> : detail::HasDType<DType::float64> {};
template <> struct DTypeTraits<bool> : detail::HasDType<DType::boolean> {};
template <> struct DTypeTraits<std::byte> : detail::HasDType<DType::uint8> {};
// clang-format on
template <class T>
  requires std::is_integral_v<T>
struct DTypeTraits<T> : detail::HasDType<detail::integer_dtype<T>> {};

/// A type that tensors and collectives can hold.
template <class T>
concept Element = requires { DTypeTraits<std::remove_cv_t<T>>::dtype; };

/// The dtype that `DTypeTraits` gives `T`, const or not.
template <Element T>
inline constexpr DType dtype_of = DTypeTraits<std::remove_cv_t<T>>::dtype;

/// Whether kernels compute on this dtype, by widening it to float.
SHARDLIB_INLINE constexpr bool is_training_dtype(DType dtype) {
  return dtype == DType::float32 || dtype == DType::bfloat16 || dtype == DType::float16;
}

/// float, bf16, fp16, or a type with the bits of one of them.
template <class T>
concept TrainingFloat = Element<T> && is_training_dtype(dtype_of<T>);

/// The bytes of one element.
SHARDLIB_INLINE constexpr std::size_t size_of(DType dtype) {
  switch (dtype) {
    case DType::float64:
    case DType::int64:
    case DType::uint64:
      return 8;
    case DType::float32:
    case DType::int32:
    case DType::uint32:
      return 4;
    case DType::bfloat16:
    case DType::float16:
    case DType::int16:
    case DType::uint16:
      return 2;
    case DType::int8:
    case DType::uint8:
    case DType::boolean:
      break;  // with no default, the compiler points here when a dtype is added
  }
  return 1;
}

/// PyTorch's name for the dtype.
constexpr std::string_view to_string(DType dtype) {
  return detail::dtype_names.at(static_cast<std::size_t>(dtype));
}

/// The inverse of `to_string`.
/// @throws UsageError for an unknown name.
DType parse_dtype(std::string_view name);

namespace detail {

/// The library's own type for a dtype.
template <DType Value>
using TypeOf = std::tuple_element_t<
    static_cast<std::size_t>(Value),
    std::tuple<float, bf16, fp16, double, std::int8_t, std::uint8_t, std::int16_t, std::uint16_t,
               std::int32_t, std::uint32_t, std::int64_t, std::uint64_t, bool>>;

SHARDLIB_INLINE constexpr std::size_t bytes_of(Index count, DType dtype) {
  return static_cast<std::size_t>(count) * size_of(dtype);
}

/// Throws unless the dtype is float32 or bfloat16. State adds up many small changes, and only those
/// two have the range and the rounding for that.
void require_state_dtype(std::string_view option, DType dtype);

/// Calls `use` with a value of the type that `dtype` names.
template <class Use>
decltype(auto) with_training_type(DType dtype, Use use) {
  if (dtype == DType::float32) return use(float{});
  if (dtype == DType::bfloat16) return use(bf16{});
  if (dtype == DType::float16) return use(fp16{});
  throw UsageError("cannot train in ", dtype, ". Use float32, bfloat16 or float16.");
}

/// The address `count` elements past `data`.
SHARDLIB_INLINE void* advance(void* data, Index count, DType dtype) {
  return static_cast<std::byte*>(data) + bytes_of(count, dtype);
}

SHARDLIB_INLINE void const* advance(void const* data, Index count, DType dtype) {
  return static_cast<std::byte const*>(data) + bytes_of(count, dtype);
}

}  // namespace detail
}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/core/dtype.ipp>
#endif
