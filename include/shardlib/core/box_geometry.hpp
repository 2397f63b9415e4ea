#pragma once

#include <shardlib/core/box.hpp>

#include <algorithm>
#include <vector>

// How boxes of one tensor meet. Resharding, saving and loading all come down to this.

namespace shardlib::detail {

inline Range extent_of(Box const& box, int dim) {
  return {box.offsets[dim], box.offsets[dim] + box.sizes[dim]};
}

/// The elements that are in both, which may be none.
inline Box intersection(Box const& a, Box const& b) {
  Box common = a;
  for (int dim = 0; dim < a.sizes.ndim(); ++dim) {
    Range const both = clamp(extent_of(a, dim), extent_of(b, dim));
    common.offsets[dim] = both.begin;
    common.sizes[dim] = both.size();
  }
  return common;
}

/// `box`, counted from the corner of `frame`.
inline Box relative_to(Box box, Box const& frame) {
  for (int dim = 0; dim < box.sizes.ndim(); ++dim) box.offsets[dim] -= frame.offsets[dim];
  return box;
}

/// The largest box that begins a run of the row-major elements of `box`, and lies within that run.
/// @pre The run is not empty.
Box first_box_of_part(Box const& box, Range part);

/// Cuts the row-major elements `part` of a box into at most 2 * ndim - 1 boxes, none empty. Their
/// elements, box after box, are those of `part` in order.
std::vector<Box> boxes_of_part(Box const& box, Range part);

/// A number that adds up over boxes. Those of some boxes sum to the whole tensor's just if they
/// hold each element once, barring a collision, so ranks can check a tiling without sharing boxes.
std::uint64_t tiling_mark(Box const& box);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/core/box_geometry.ipp>
#endif
