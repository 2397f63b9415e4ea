#pragma once

#include <shardlib/core/box_geometry.hpp>

#include <algorithm>
#include <span>
#include <vector>

namespace shardlib::detail {

struct RankedBox {
  int rank;
  Box box;
};

/// Says in a few numbers which ranks saved which part of a tensor, so that a loader opens only
/// their files. Rank `ranks.begin + i` holds the coordinates below `first + i * step` that no
/// earlier rank holds. With a step of zero, any of `ranks` may hold anything.
struct LayoutRule {
  /// The coordinate is the row-major position.
  static constexpr Index flat = -1;

  Range ranks{};
  Index dim = flat;
  Index first = 0;
  Index step = 0;

  /// @pre There is a box, and they are in the order of their ranks.
  static LayoutRule infer(Shape const& shape, std::span<RankedBox const> boxes) {
    Range const ranks{boxes.front().rank, boxes.back().rank + 1};
    for (Index dim = flat; dim < shape.ndim() && ranks.size() > 1; ++dim) {
      LayoutRule rule{ranks, dim};
      Index second = 0;
      for (auto const& [rank, box] : boxes) {
        if (rank == ranks.begin) rule.first = std::max(rule.first, rule.span_of(box, shape).end);
        if (rank == ranks.begin + 1) second = std::max(second, rule.span_of(box, shape).end);
      }
      rule.step = second - rule.first;
      auto const obeys = [&](RankedBox const& held) {
        return rule.ranks_of(held.box, shape) == Range{held.rank, held.rank + 1};
      };
      if (rule.step > 0 && std::ranges::all_of(boxes, obeys)) return rule;
    }
    return {ranks};
  }

  /// The ranks that may hold some of a box that is not empty.
  [[nodiscard]] Range ranks_of(Box const& box, Shape const& shape) const {
    if (step == 0) return ranks;
    auto const rank_at = [&](Index at) {
      return ranks.begin + (at < first ? 0 : 1 + (at - first) / step);
    };
    Range const span = span_of(box, shape);
    return clamp({rank_at(span.begin), rank_at(span.end - 1) + 1}, ranks);
  }

 private:
  [[nodiscard]] Range span_of(Box const& box, Shape const& shape) const {
    if (dim != flat) return extent_of(box, static_cast<int>(dim));
    return {box.global_index(shape, 0), box.global_index(shape, box.numel() - 1) + 1};
  }
};

}  // namespace shardlib::detail
