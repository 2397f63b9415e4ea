#pragma once

#include <shardlib/tensor/mover.hpp>
#include <shardlib/tensor/reshard.hpp>

namespace shardlib::detail {

SHARDLIB_BODY void require_box(Box const& box, TensorInfo const& tensor, Index room) {
  if (!box.fits_in(tensor.shape)) {
    throw ShapeError("the box ", box, " does not lie in ", quote(tensor.name), " of shape ",
                     tensor.shape, ". Ask for one that does.");
  }
  require_count(concat("the array for ", quote(tensor.name)), room, box.numel(),
                concat("its box is ", box));
}

SHARDLIB_BODY void move_pieces(AnyGroup const& group, HeldTensor const& tensor,
                               std::vector<Piece> from, std::vector<Piece> to,
                               MoveOptions const& options) {
  Mover{group, options.staging_bytes}.move(
      {{tensor.name, tensor.shape, tensor.dtype, std::move(from)}},
      {{tensor.name, tensor.shape, tensor.dtype, std::move(to)}});
}

}  // namespace shardlib::detail
