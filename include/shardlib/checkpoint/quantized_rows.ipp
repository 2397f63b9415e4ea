#pragma once

#include <shardlib/checkpoint/quantized_rows.hpp>
#include <shardlib/tensor/cast.hpp>

#include <utility>

namespace shardlib {
namespace detail {

inline bool has_floating_rows(ListedTensor const& tensor) {
  return is_floating(tensor.dtype) && tensor.shape.ndim() == 2 && tensor.shape[1] > 0 &&
         !tensor.per_rank;
}

struct QuantizedRows {
  State state;
  RowFormat format;
  Selector select;

  [[nodiscard]] Listing list(ViewRequest const& request) const {
    Listing listing = state.list(request);
    bool picks_any = false;
    for (ListedTensor& tensor : listing.tensors) {
      if (!has_floating_rows(tensor) || (select && !select(tensor.info()))) continue;
      tensor.row_format = format;
      picks_any = true;
    }
    if (picks_any) return listing;
    throw UsageError(
        "the selector of `quantized_rows` picks no floating tensor of two dimensions. Correct it, "
        "or leave that view out.");
  }
};

SHARDLIB_BODY void require_packable(ListedTensor const& tensor) {
  if (!tensor.row_format) return;
  std::string const refusal =
      concat("cannot export the rows of ", quote(tensor.name()), ", which is ", tensor.dtype, ' ',
             tensor.shape, ", as ", to_string(*tensor.row_format), ". ");
  if (tensor.scaled_tile)
    throw UsageError(refusal, "`block_scaled` picks it too. Leave it out of one of the views.");
  if (!has_floating_rows(tensor))
    throw UsageError(refusal, "Put `quantized_rows` outside the other views.");
  if (!PackedRow{*tensor.row_format, tensor.shape[1]}.is_readable())
    throw UsageError(refusal, "Two codes share a byte, so pad it to an even width, or use 8 bits.");
}

SHARDLIB_BODY void require_plain_rows(Listing const& listing, std::string_view use) {
  for (ListedTensor const& tensor : listing.tensors) {
    if (!tensor.row_format) continue;
    throw UsageError(use, " cannot take the rows of ", quote(tensor.name()), " as ",
                     to_string(*tensor.row_format),
                     ". Leave `quantized_rows` out, or use `export_weights`.");
  }
}

}  // namespace detail

SHARDLIB_BODY State quantized_rows(State state, RowFormat format, Selector const& select) {
  if (static_cast<std::size_t>(format) >= detail::row_format_names.size()) {
    throw UsageError("there is no row format ", static_cast<int>(format), ". Give one of ",
                     detail::join(detail::row_format_names, ", "), '.');
  }
  return detail::QuantizedRows{std::move(state), format, select};
}

}  // namespace shardlib
