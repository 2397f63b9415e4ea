#pragma once

#include <shardlib/core/box.hpp>

#include <algorithm>
#include <optional>
#include <set>
#include <span>
#include <tuple>
#include <utility>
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

/// The positions in the list of two boxes that share an element, if any do.
/// @pre All have the same number of dimensions.
inline std::optional<std::pair<std::size_t, std::size_t>> find_overlap(std::span<Box const> boxes) {
  std::vector<std::size_t> order;
  for (std::size_t i = 0; i < boxes.size(); ++i) {
    if (boxes[i].numel() > 0) order.push_back(i);
  }
  if (order.size() < 2) return std::nullopt;
  if (boxes[0].sizes.ndim() == 0) return std::pair{order[0], order[1]};

  // A sweep along the dimension with the most cuts compares the fewest pairs.
  int sweep = 0;
  std::size_t most_cuts = 0;
  for (int dim = 0; dim < boxes[0].sizes.ndim(); ++dim) {
    std::set<Index> cuts;
    for (std::size_t const i : order) cuts.insert(boxes[i].offsets[dim]);
    if (cuts.size() > most_cuts) std::tie(sweep, most_cuts) = std::pair{dim, cuts.size()};
  }
  std::ranges::sort(order, {},
                    [&](std::size_t i) { return std::pair{boxes[i].offsets[sweep], i}; });
  for (auto i = order.begin(); i != order.end(); ++i) {
    Index const end = extent_of(boxes[*i], sweep).end;
    for (auto j = i + 1; j != order.end() && boxes[*j].offsets[sweep] < end; ++j) {
      if (intersection(boxes[*i], boxes[*j]).numel() > 0) return std::minmax(*i, *j);
    }
  }
  return std::nullopt;
}

}  // namespace shardlib::detail
