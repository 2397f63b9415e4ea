#pragma once

#include <shardlib/core/shape.hpp>

#include <string>

namespace shardlib {

/// A rectangular piece of a tensor.
struct Box {
  Shape offsets;  ///< Of its first element, in each dimension of the tensor.
  Shape sizes;    ///< As many as there are offsets.

  /// The box that covers a tensor of `shape`.
  static Box whole(Shape const& shape) { return {Shape::origin(shape.ndim()), shape}; }

  /// @throws ShapeError past `Shape::max_elements`.
  [[nodiscard]] Index numel() const { return sizes.numel(); }

  /// Whether it has the dimensions of `shape`, and lies inside it.
  [[nodiscard]] bool fits_in(Shape const& shape) const {
    if (offsets.ndim() != shape.ndim() || sizes.ndim() != shape.ndim()) return false;
    for (int dim = 0; dim < shape.ndim(); ++dim) {
      if (offsets[dim] < 0 || sizes[dim] < 0 || sizes[dim] > shape[dim] - offsets[dim]) {
        return false;
      }
    }
    return true;
  }

  /// The row-major position, in a tensor of `shape`, of the box's `local`-th element.
  [[nodiscard]] SHARDLIB_HOST_DEVICE Index global_index(Shape const& shape, Index local) const {
    Index global = 0;
    Index stride = 1;
    for (int dim = shape.ndim() - 1; dim > 0; --dim) {
      global += (offsets[dim] + local % sizes[dim]) * stride;
      local /= sizes[dim];
      stride *= shape[dim];
    }
    return shape.ndim() == 0 ? 0 : global + (offsets[0] + local) * stride;
  }

  /// Empty boxes are equal only if their offsets and sizes are.
  friend bool operator==(Box const&, Box const&) = default;
  /// Such as "[3, 20] at [6, 0]": the sizes come first.
  friend std::string to_string(Box const& box) {
    return detail::concat(box.sizes, " at ", box.offsets);
  }
};

namespace detail {

/// How many elements of the box follow each other in the tensor before the first gap.
inline Index run_length(Box const& box, Shape const& shape) {
  Index length = 1;
  for (int dim = shape.ndim() - 1; dim >= 0; --dim) {
    length *= box.sizes[dim];
    if (box.sizes[dim] != shape[dim]) break;
  }
  return length;
}

}  // namespace detail
}  // namespace shardlib
