#pragma once

#include <shardlib/core/box_geometry.hpp>

#include <algorithm>
#include <bitset>
#include <optional>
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

  /// The ranks that may hold some of a box that is not empty.
  [[nodiscard]] Range ranks_of(Box const& box, Shape const& shape) const {
    if (step == 0) return ranks;
    auto const rank_at = [&](Index at) {
      return ranks.begin + (at < first ? 0 : 1 + (at - first) / step);
    };
    Range const span = span_of(box, shape);
    return clamp({rank_at(span.begin), rank_at(span.end - 1) + 1}, ranks);
  }

  /// The coordinates from a box's first element to its last.
  [[nodiscard]] Range span_of(Box const& box, Shape const& shape) const {
    if (dim != flat) return extent_of(box, static_cast<int>(dim));
    return {box.global_index(shape, 0), box.global_index(shape, box.numel() - 1) + 1};
  }
};

/// Finds a tensor's rule from its boxes. It keeps only those of the first two ranks, which fix the
/// bands, and of the latest, whose band has no end if it is the last.
class RuleFinder {
 public:
  /// @pre Boxes come in the order of their ranks.
  void add(Shape const& shape, RankedBox const& held) {
    if (!kept_.empty() && held.rank > kept_.back().rank &&
        kept_.back().rank > kept_.front().rank + 1) {
      for (Index dim = LayoutRule::flat; dim < shape.ndim(); ++dim) {
        if (!obeyed(shape, dim, held.rank)) is_broken_.set(static_cast<std::size_t>(dim + 1));
      }
      int const latest = kept_.back().rank;
      while (kept_.back().rank == latest) kept_.pop_back();
    }
    kept_.push_back(held);
  }

  [[nodiscard]] LayoutRule rule(Shape const& shape) const {
    if (kept_.empty()) return {};
    Range const ranks{kept_.front().rank, kept_.back().rank + 1};
    for (Index dim = LayoutRule::flat; dim < shape.ndim() && ranks.size() > 1; ++dim) {
      if (auto const found = obeyed(shape, dim, kept_.back().rank)) return *found;
    }
    return {ranks};
  }

 private:
  /// The bands along `dim`, if all boxes so far lie in theirs.
  [[nodiscard]] std::optional<LayoutRule> obeyed(Shape const& shape, Index dim,
                                                 int last_rank) const {
    if (is_broken_.test(static_cast<std::size_t>(dim + 1))) return std::nullopt;
    LayoutRule rule{{kept_.front().rank, last_rank + 1}, dim};
    Index second = 0;
    for (auto const& [rank, box] : kept_) {
      if (rank == rule.ranks.begin) rule.first = std::max(rule.first, rule.span_of(box, shape).end);
      if (rank == rule.ranks.begin + 1) second = std::max(second, rule.span_of(box, shape).end);
    }
    rule.step = second - rule.first;
    auto const obeys = [&](RankedBox const& held) {
      return rule.ranks_of(held.box, shape) == Range{held.rank, held.rank + 1};
    };
    return rule.step > 0 && std::ranges::all_of(kept_, obeys) ? std::optional{rule} : std::nullopt;
  }

  std::vector<RankedBox> kept_;
  /// For the flat coordinate, and then for each dimension.
  std::bitset<Shape::max_dimensions + 1> is_broken_;
};

}  // namespace shardlib::detail
