#pragma once

#include <shardlib/core/box.hpp>

#include <bitset>
#include <optional>
#include <utility>
#include <vector>

namespace shardlib::detail {

/// Says in a few numbers which ranks saved which part of a tensor, so that a loader opens only
/// their files. Rank `ranks.begin + i` holds the coordinates below `first + i * step` that no
/// earlier rank holds. With a step of zero, any of `ranks` may hold anything.
struct LayoutRule {
  /// As `dim`, this makes the coordinate an element's row-major position.
  static constexpr Index flat = -1;

  Range ranks{};
  Index dim = flat;
  Index first = 0;
  Index step = 0;

  /// The ranks that may hold some of a box that is not empty.
  [[nodiscard]] Range ranks_of(Box const& box, Shape const& shape) const;

  /// The coordinates from a box's first element to its last.
  [[nodiscard]] Range span_of(Box const& box, Shape const& shape) const;
};

/// Finds a tensor's rule from its boxes. It keeps only those of the first two ranks, which fix the
/// bands, and of the latest, whose band has no end if it is the last.
class RuleFinder {
 public:
  /// @pre Boxes come in the order of their ranks.
  void add(Shape const& shape, int rank, Box const& box);
  [[nodiscard]] LayoutRule rule(Shape const& shape) const;

 private:
  /// The bands along `dim`, if all boxes so far lie in theirs.
  [[nodiscard]] std::optional<LayoutRule> obeyed(Shape const& shape, Index dim,
                                                 int last_rank) const;

  /// Boxes, each with the rank that holds it.
  std::vector<std::pair<int, Box>> kept_;
  /// Whether some box has left its band: along the flat coordinate, and then along each dimension.
  std::bitset<Shape::max_dimensions + 1> is_broken_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/format/layout_rule.ipp>
#endif
