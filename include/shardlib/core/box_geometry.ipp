#pragma once

#include <shardlib/core/box_geometry.hpp>
#include <shardlib/core/random.hpp>

namespace shardlib::detail {

SHARDLIB_BODY std::vector<Box> boxes_of_part(Box const& box, Range part) {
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

SHARDLIB_BODY std::uint64_t tiling_mark(Box const& box) {
  std::uint64_t mark = 1;
  for (int dim = 0; dim < box.sizes.ndim(); ++dim) {
    RandomKey const edges{static_cast<std::uint64_t>(dim), "tiling"};
    mark *= edges.bits(extent_of(box, dim).end) - edges.bits(box.offsets[dim]);
  }
  return mark;
}

}  // namespace shardlib::detail
