#pragma once

#include <shardlib/core/error.hpp>
#include <shardlib/core/shape.hpp>

#include <array>
#include <cstdint>
#include <string_view>

namespace shardlib {

/// How the rows of embedding tables travel. Finite values saturate. A value that is not finite
/// arrives as one that is not, so an overflow is still seen.
///
/// Its `fp8` and `int8` are not the encodings that `BlockCodec` calls so, in which dense weights
/// travel: this `fp8` has another bias and no scale for each block, and this `int8` has an offset.
enum class Wire : std::uint8_t {
  fp32,
  fp16,
  bf16,
  /// 4 exponent bits and 3 mantissa bits, with a bias of 15. Its largest value is 0.9375.
  fp8,
  /// The same, with a scale for each row that fits its largest value.
  fp8_rowwise,
  /// 256 even steps from the least to the greatest of each 32 values.
  int8,
  /// 2 exponent bits and 1 mantissa bit, times a power of two that each 32 values share.
  mx4,
};

namespace detail {

/// The wire formats in their order, as a plan's file spells them.
inline constexpr std::array<std::string_view, 7> wire_names{"fp32",        "fp16", "bf16", "fp8",
                                                            "fp8_rowwise", "int8", "mx4"};

}  // namespace detail

/// The enumerator's name.
constexpr std::string_view to_string(Wire wire) {
  return detail::wire_names.at(static_cast<std::size_t>(wire));
}

/// How rows are encoded for their journey. Sender and receiver must use equal codecs.
struct RowCodec {
  Wire wire = Wire::fp32;  ///< The default loses nothing.
  /// For fp16, bf16 and fp8: values are multiplied by it before they travel, and divided after.
  float scale = 1;

  /// Compares the scale even where the wire ignores it.
  friend bool operator==(RowCodec const&, RowCodec const&) = default;
};

namespace detail {

/// So many values of a row share the scales of int8 and mx4.
inline constexpr Index wire_group = 32;

SHARDLIB_INLINE bool has_wire_groups(Wire wire) { return wire == Wire::int8 || wire == Wire::mx4; }

SHARDLIB_INLINE Index row_code_bytes(Wire wire, Index width) {
  if (wire == Wire::fp32) return 4 * width;
  if (wire == Wire::fp16 || wire == Wire::bf16) return 2 * width;
  return wire == Wire::mx4 ? ceil_div(width, Index{2}) : width;
}

/// The bytes of one group's scales, or of a row's if the wire has no groups.
SHARDLIB_INLINE Index wire_scale_bytes(Wire wire) {
  if (wire == Wire::int8) return 8;
  if (wire == Wire::fp8_rowwise) return 4;
  return wire == Wire::mx4 ? 1 : 0;
}

SHARDLIB_INLINE Index encoded_row_bytes(RowCodec codec, Index width) {
  Index const groups = has_wire_groups(codec.wire) ? ceil_div(width, wire_group) : 1;
  return row_code_bytes(codec.wire, width) + groups * wire_scale_bytes(codec.wire);
}

}  // namespace detail
}  // namespace shardlib
