#pragma once

#include <shardlib/checkpoint/format/row_formats.hpp>
#include <shardlib/core/error.hpp>
#include <shardlib/core/lanes.hpp>

#include <algorithm>
#include <cmath>
#include <cstring>

namespace shardlib::detail {

SHARDLIB_BODY PackedRow::PackedRow(RowFormat format, Index width)
    : format_{format},
      width_{width},
      bits_{format == RowFormat::int4 || format == RowFormat::torchrec_int4 ? 4 : 8} {
  constexpr Index torchrec_alignment = 16;
  Index const code_bytes = ceil_div(width * bits_, Index{8});
  Index const scale_bytes = format == RowFormat::int8 ? 8 : 4;
  bytes_ = code_bytes + scale_bytes;
  if (format == RowFormat::int8 || format == RowFormat::int4) {
    scale_at_ = code_bytes;
  } else {
    codes_at_ = scale_bytes;
    bytes_ = round_up(bytes_, torchrec_alignment);
  }
}

SHARDLIB_BODY bool PackedRow::pack_row(float const* row, float least, float greatest,
                                       std::uint8_t* packed) const {
  auto const top_code = static_cast<float>((1 << bits_) - 1);
  bool const is_wide = format_ == RowFormat::int8;
  // The codes make up for the rounding of the two numbers that a reader will use.
  if (!is_wide) least = fp16{least};
  float const range = ieee::subtract(greatest, least);
  float scale = ieee::divide(range, top_code);
  if (!is_wide) scale = fp16{scale};
  if (!is_finite(scale)) return false;
  if (!is_wide && scale == 0) scale = 1;
  float const codes_per_unit =
      is_wide ? ieee::divide(top_code, ieee::add(range, 1e-8F)) : ieee::divide(1, scale);

  std::fill_n(packed, bytes_, 0);
  if (is_wide) {
    std::memcpy(packed + scale_at_, std::array{scale, least}.data(), 2 * sizeof(float));
  } else {
    std::memcpy(packed + scale_at_, std::array{fp16{scale}, fp16{least}}.data(), 2 * sizeof(fp16));
  }
  for (Index column = 0; column < width_; ++column) {
    float const exact = ieee::multiply(ieee::subtract(row[column], least), codes_per_unit);
    long const code = std::lrint(std::clamp(exact, 0.0F, top_code));
    Index const bit = column * bits_;
    packed[codes_at_ + bit / 8] |= static_cast<std::uint8_t>(code << bit % 8);
  }
  return true;
}

SHARDLIB_BODY void PackedRow::pack(std::string_view name, Index first_row,
                                   std::span<float const> values, std::uint8_t* packed) const {
  for (Index i = 0; i < std::ssize(values) / width_; ++i) {
    std::span const row{values.data() + i * width_, static_cast<std::size_t>(width_)};
    if (!std::ranges::all_of(row, [](float value) { return is_finite(value); })) {
      throw UsageError("row ", first_row + i, " of ", quote(name), " is not finite, so it has no ",
                       "scale. Mend the weights, or leave that tensor out of `quantized_rows`.");
    }
    auto const [least, greatest] = std::ranges::minmax(row);
    if (pack_row(row.data(), least, greatest, packed + i * bytes_)) continue;
    bool const is_wide = format_ == RowFormat::int8;
    throw UsageError("row ", first_row + i, " of ", quote(name), " runs from ", least, " to ",
                     greatest, ", but the format ", to_string(format_),
                     " keeps a row's scale and least value in ",
                     is_wide ? "float32. Leave" : "float16. Use the format int8, or leave",
                     " that tensor out of `quantized_rows`.");
  }
}

}  // namespace shardlib::detail
