#pragma once

#include <shardlib/checkpoint/block_scaled.hpp>
#include <shardlib/checkpoint/format/scaling_config.hpp>
#include <shardlib/checkpoint/quantized_rows.hpp>
#include <shardlib/tensor/cast.hpp>

#include <utility>

namespace shardlib {
namespace detail {

inline bool is_floating_matrix(ListedTensor const& tensor) {
  return is_floating(tensor.dtype) && tensor.shape.ndim() >= 2 && !tensor.per_rank;
}

struct BlockScaled {
  State state;
  Selector select;
  Shape tile;

  [[nodiscard]] Listing list(ViewRequest const& request) const {
    Listing listing = state.list(request);
    bool picks_any = false;
    for (ListedTensor& tensor : listing.tensors) {
      if (!is_floating_matrix(tensor) || (select && !select(tensor.info()))) continue;
      tensor.scaled_tile = tile;
      picks_any = true;
    }
    if (picks_any) return listing;
    throw UsageError(
        "the selector of `block_scaled` picks no floating tensor of two or more dimensions. "
        "Correct it, or leave that view out.");
  }
};

SHARDLIB_BODY std::optional<Shape> scaled_tile_of(Listing const& listing) {
  std::optional<Shape> common;
  for (ListedTensor const& tensor : listing.tensors) {
    if (!tensor.scaled_tile) continue;
    Shape const& tile = *tensor.scaled_tile;
    if (!is_floating_matrix(tensor) || !is_tile(tile)) {
      throw UsageError("a view would scale ", quote(tensor.name()), ", which is ", tensor.dtype,
                       ' ', tensor.shape, ", by tiles of ", tile,
                       ". Put `block_scaled` outside the other views.");
    }
    if (common && *common != tile) {
      throw UsageError(quote(tensor.name()), " is scaled by tiles of ", tile,
                       ", and other tensors by tiles of ", *common,
                       ", but a model's config states one. Give all the same.");
    }
    common = tile;
  }
  return common;
}

SHARDLIB_BODY void require_unscaled(Listing const& listing, std::string_view use) {
  require_plain_rows(listing, use);
  for (ListedTensor const& tensor : listing.tensors) {
    if (!tensor.scaled_tile) continue;
    throw UsageError(use, " cannot keep ", quote(tensor.name()),
                     " block-scaled. Leave `block_scaled` out, or use `export_weights`.");
  }
}

}  // namespace detail

SHARDLIB_BODY State block_scaled(State state, Selector const& select, Shape const& tile) {
  if (!detail::is_tile(tile)) {
    throw ShapeError("cannot scale by tiles of ", tile,
                     ". Give their rows and columns, each from 1 to 2^31, such as {128, 128}.");
  }
  return detail::BlockScaled{std::move(state), select, tile};
}

}  // namespace shardlib
