#pragma once

#include <shardlib/checkpoint/format/row_formats.hpp>
#include <shardlib/checkpoint/state.hpp>

namespace shardlib {

/// The same state, with the floating matrices that `select` picks exported for serving, such as
/// embedding tables. Each becomes a uint8 matrix of the same name and rows, in which a row has its
/// own scale. Other tensors are passed over, and an empty selector picks all else. The export's
/// metadata has each one's format under NAME.row_format.
///
/// Only an export takes the view. It refuses a row that is not finite or that the format cannot
/// scale, a 4-bit format for an odd width, and a selector that picks no matrix.
/// @throws UsageError if `format` is none of the enumerators.
State quantized_rows(State state, RowFormat format, Selector const& select = {});

namespace detail {

/// Throws unless a tensor with a `row_format` can be written so, as later views have left it.
void require_packable(ListedTensor const& tensor);

/// Throws if a tensor has a `row_format`. `use`, such as "a save", is what cannot honour that.
void require_plain_rows(Listing const& listing, std::string_view use);

}  // namespace detail
}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/quantized_rows.ipp>
#endif
