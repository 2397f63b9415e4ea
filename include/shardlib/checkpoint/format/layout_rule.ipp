#pragma once

#include <shardlib/checkpoint/format/layout_rule.hpp>
#include <shardlib/core/box_geometry.hpp>

#include <algorithm>

namespace shardlib::detail {

SHARDLIB_BODY Range LayoutRule::ranks_of(Box const& box, Shape const& shape) const {
  if (step == 0) return ranks;
  auto const rank_at = [&](Index at) {
    return ranks.begin + (at < first ? 0 : 1 + (at - first) / step);
  };
  Range const span = span_of(box, shape);
  return clamp({rank_at(span.begin), rank_at(span.end - 1) + 1}, ranks);
}

SHARDLIB_BODY Range LayoutRule::span_of(Box const& box, Shape const& shape) const {
  if (dim != flat) return extent_of(box, static_cast<int>(dim));
  return {box.global_index(shape, 0), box.global_index(shape, box.numel() - 1) + 1};
}

SHARDLIB_BODY void RuleFinder::add(Shape const& shape, int rank, Box const& box) {
  if (!kept_.empty() && rank > kept_.back().first && kept_.back().first > kept_.front().first + 1) {
    for (Index dim = LayoutRule::flat; dim < shape.ndim(); ++dim) {
      if (!obeyed(shape, dim, rank)) is_broken_.set(static_cast<std::size_t>(dim + 1));
    }
    int const latest = kept_.back().first;
    while (kept_.back().first == latest) kept_.pop_back();
  }
  kept_.emplace_back(rank, box);
}

SHARDLIB_BODY LayoutRule RuleFinder::rule(Shape const& shape) const {
  if (kept_.empty()) return {};
  Range const ranks{kept_.front().first, kept_.back().first + 1};
  for (Index dim = LayoutRule::flat; dim < shape.ndim() && ranks.size() > 1; ++dim) {
    if (auto const found = obeyed(shape, dim, kept_.back().first)) return *found;
  }
  return {ranks};
}

SHARDLIB_BODY std::optional<LayoutRule> RuleFinder::obeyed(Shape const& shape, Index dim,
                                                           int last_rank) const {
  if (is_broken_.test(static_cast<std::size_t>(dim + 1))) return std::nullopt;
  LayoutRule rule{{kept_.front().first, last_rank + 1}, dim};
  Index second = 0;
  for (auto const& [rank, box] : kept_) {
    if (rank == rule.ranks.begin) rule.first = std::max(rule.first, rule.span_of(box, shape).end);
    if (rank == rule.ranks.begin + 1) second = std::max(second, rule.span_of(box, shape).end);
  }
  rule.step = second - rule.first;
  auto const obeys = [&](std::pair<int, Box> const& held) {
    return rule.ranks_of(held.second, shape) == Range{held.first, held.first + 1};
  };
  return rule.step > 0 && std::ranges::all_of(kept_, obeys) ? std::optional{rule} : std::nullopt;
}

}  // namespace shardlib::detail
