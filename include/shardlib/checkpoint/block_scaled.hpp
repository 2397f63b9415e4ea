#pragma once

#include <shardlib/checkpoint/state.hpp>

#include <optional>
#include <string_view>

namespace shardlib {

/// The same state, with the floating matrices that `select` picks exported as block-scaled FP8:
/// E4M3 codes under their own names, and a float32 scale for each `tile` under NAME_scale_inv.
/// Tiles lie in the last two dimensions, so a stack of matrices will do. Vectors and integers are
/// passed over, and an empty selector picks all else. The export's config.json records the tile.
///
/// `load` takes the view too, though it reads such files without it. A save or a state dict refuses
/// it, and so does any use if no matrix is picked.
/// @throws ShapeError unless `tile` is two numbers from 1 to 2^31.
State block_scaled(State state, Selector const& select, Shape const& tile = {128, 128});

namespace detail {

/// The tile of a listing's block-scaled tensors, if it has any.
/// @throws UsageError if they differ in it, or one is no floating matrix.
std::optional<Shape> scaled_tile_of(Listing const& listing);

/// Throws if a tensor is scaled by tiles or by rows. `use`, such as "a save", cannot honour that.
void require_unscaled(Listing const& listing, std::string_view use);

}  // namespace detail
}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/block_scaled.ipp>
#endif
