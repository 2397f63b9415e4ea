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

SHARDLIB_INLINE Index encoded_row_bytes(RowCodec codec, Index width) {
  Index const groups = ceil_div(width, wire_group);
  if (codec.wire == Wire::fp32) return 4 * width;
  if (codec.wire == Wire::fp16 || codec.wire == Wire::bf16) return 2 * width;
  if (codec.wire == Wire::int8) return width + 8 * groups;
  // A lane's four codes are then aligned in every row.
  if (codec.wire == Wire::mx4) return round_up(ceil_div(width, Index{2}) + groups, Index{2});
  return codec.wire == Wire::fp8 ? width : width + 4;
}

}  // namespace detail
}  // namespace shardlib
