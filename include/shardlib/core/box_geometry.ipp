#pragma once

#include <shardlib/core/box_geometry.hpp>
#include <shardlib/core/random.hpp>

namespace shardlib::detail {

SHARDLIB_BODY Box first_box_of_part(Box const& box, Range part) {
  Box first = box;
  Index stride = box.numel();
  for (int dim = 0; dim < box.sizes.ndim(); ++dim) {
    stride /= box.sizes[dim];
    Index const position = part.begin / stride % box.sizes[dim];
    first.offsets[dim] += position;
    first.sizes[dim] = 1;
    if (part.begin % stride != 0 || stride > part.size()) continue;
    first.sizes[dim] = std::min(part.size() / stride, box.sizes[dim] - position);
    break;  // the dimensions inside this one stay whole
  }
  return first;
}

SHARDLIB_BODY std::vector<Box> boxes_of_part(Box const& box, Range part) {
  std::vector<Box> boxes;
  for (; part.begin < part.end; part.begin += boxes.back().numel())
    boxes.push_back(first_box_of_part(box, part));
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
