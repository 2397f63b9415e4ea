#pragma once

#include <shardlib/checkpoint/format/safetensors_format.hpp>
#include <shardlib/core/json.hpp>

namespace shardlib::detail {

SHARDLIB_BODY FormatDType const* find_format_dtype(std::string_view name) {
  auto const* const found = std::ranges::find(format_dtypes, name, &FormatDType::name);
  return found == format_dtypes.end() ? nullptr : found;
}

SHARDLIB_BODY FormatDType const& format_dtype_of(DType dtype) {
  return *std::ranges::find_if(format_dtypes, [&](auto const& row) { return row.dtype == dtype; });
}

SHARDLIB_BODY std::optional<Index> packed_bytes(Index count, int bits) {
  if (count % 8 * bits % 8 != 0) return std::nullopt;
  return count / 8 * bits + count % 8 * bits / 8;
}

SHARDLIB_BODY bool is_within_limits(Shape const& shape) {
  auto const is_long = [](Index extent) { return extent > Shape::max_elements; };
  try {
    static_cast<void>(shape.numel());
    return std::ranges::none_of(shape, is_long);
  } catch (ShapeError const&) {
    return false;
  }
}

}  // namespace shardlib::detail
