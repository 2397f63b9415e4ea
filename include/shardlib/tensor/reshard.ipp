#pragma once

#include <shardlib/tensor/redistribute.hpp>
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

SHARDLIB_BODY void move_pieces(AnyGroup const& group, std::string_view name, DType dtype,
                               std::span<Piece const> from, std::span<Piece const> to,
                               MoveOptions const& options) {
  Redistributor{group, options.staging_bytes}.run(name, dtype, from, to);
}

}  // namespace shardlib::detail
