#pragma once

#include <shardlib/core/box.hpp>
#include <shardlib/core/random.hpp>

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

/// Cuts the row-major elements `part` of a box into at most 2 * ndim - 1 boxes, none empty. Their
/// elements, box after box, are those of `part` in order.
inline std::vector<Box> boxes_of_part(Box const& box, Range part) {
  std::vector<Box> boxes;
  for (Index first = part.begin; first < part.end; first += boxes.back().numel()) {
    Box piece = box;
    bool has_grown = false;  // once a dimension has, the ones inside it stay whole
    Index stride = box.numel();
    for (int dim = 0; dim < box.sizes.ndim() && !has_grown; ++dim) {
      stride /= box.sizes[dim];
      Index const position = first / stride % box.sizes[dim];
      has_grown = first % stride == 0 && stride <= part.end - first;
      piece.offsets[dim] += position;
      piece.sizes[dim] =
          has_grown ? std::min((part.end - first) / stride, box.sizes[dim] - position) : 1;
    }
    boxes.push_back(piece);
  }
  return boxes;
}

/// Calls `visit(position in a, position in b, count)` for each run of the intersection that is
/// contiguous in both boxes, in row-major order.
template <class Visit>
void for_each_common_run(Box const& a, Box const& b, Visit visit) {
  Box const common = intersection(a, b);
  Box const in_a = relative_to(common, a);
  Box const in_b = relative_to(common, b);
  Index const count = common.numel();
  Index const run = std::min(run_length(in_a, a.sizes), run_length(in_b, b.sizes));
  for (Index done = 0; done < count; done += run) {
    visit(in_a.global_index(a.sizes, done), in_b.global_index(b.sizes, done), run);
  }
}

/// A number that adds up over boxes. Those of some boxes sum to the whole tensor's just if they
/// hold each element once, barring a collision, so ranks can check a tiling without sharing boxes.
inline std::uint64_t tiling_mark(Box const& box) {
  std::uint64_t mark = 1;
  for (int dim = 0; dim < box.sizes.ndim(); ++dim) {
    RandomKey const edges{static_cast<std::uint64_t>(dim), "tiling"};
    mark *= edges.bits(extent_of(box, dim).end) - edges.bits(box.offsets[dim]);
  }
  return mark;
}

}  // namespace shardlib::detail
