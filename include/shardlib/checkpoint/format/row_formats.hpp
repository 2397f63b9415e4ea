#pragma once

#include <shardlib/core/shape.hpp>

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

namespace shardlib {

/// FBGEMM's layouts of a quantised row. A value is its code times the row's scale, plus the row's
/// least value. Two 4-bit codes share a byte, with the first in the low half.
enum class RowFormat : std::uint8_t {
  /// The codes, and then the scale and the least value in float32. PyTorch's
  /// `embedding_bag_byte_rowwise_offsets` reads it.
  int8,
  /// The codes, and then those two in float16, for `embedding_bag_4bit_rowwise_offsets`.
  int4,
  /// The scale and the least value in float16, the codes, and zeros up to a multiple of 16 bytes.
  /// The state dict of TorchRec's quantised modules has it.
  torchrec_int8,
  /// The same, with 4-bit codes.
  torchrec_int4,
};

namespace detail {

inline constexpr std::array<std::string_view, 4> row_format_names{"int8", "int4", "torchrec_int8",
                                                                  "torchrec_int4"};

/// A file's metadata has the format of the tensor X under X and this.
inline constexpr std::string_view row_format_suffix = ".row_format";

/// Where the parts of a quantised row lie.
class PackedRow {
 public:
  PackedRow(RowFormat format, Index width);

  /// Whether the codes fill whole bytes, without which a reader cannot tell the width.
  [[nodiscard]] bool is_readable() const { return width_ * bits_ % 8 == 0; }
  [[nodiscard]] Index bytes() const { return bytes_; }

  /// Quantises whole rows of the tensor `name`, from `first_row` on, with FBGEMM's arithmetic.
  /// @throws UsageError for a row that is not finite, or whose scale or least value would not be.
  void pack(std::string_view name, Index first_row, std::span<float const> values,
            std::uint8_t* packed) const;

 private:
  /// Returns false if the format cannot hold those bounds.
  bool pack_row(float const* row, float least, float greatest, std::uint8_t* packed) const;

  RowFormat format_;
  Index width_;
  int bits_;
  Index codes_at_ = 0;
  Index scale_at_ = 0;
  Index bytes_ = 0;
};

}  // namespace detail

/// The enumerator's name.
constexpr std::string_view to_string(RowFormat format) {
  return detail::row_format_names.at(static_cast<std::size_t>(format));
}

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/format/row_formats.ipp>
#endif
