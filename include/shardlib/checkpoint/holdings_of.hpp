#pragma once

#include <shardlib/checkpoint/state.hpp>
#include <shardlib/tensor/holdings.hpp>

namespace shardlib {

/// A state's tensors, as its views show them, for either end of a `Transfer`. Its sources must
/// outlive the transfer.
///
/// It is collective only over `group`, which has the ranks that hold this end. The destination's
/// own dtypes count, so `cast_to` has no effect.
/// @throws UsageError if the state has a `value`, because a transfer moves only tensors.
[[nodiscard]] Holdings holdings_of(AnyGroup const& group, State const& state);

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/holdings_of.ipp>
#endif
