#pragma once

#include <shardlib/embedding/partitioner.hpp>

#include <algorithm>
#include <functional>
#include <optional>
#include <queue>
#include <utility>
#include <vector>

namespace shardlib {
namespace detail {

/// The least multiple of 4 that divides the width and is at least `min_partition`, or the width.
Index column_block_width(Index width, Index min_partition);

/// Proposes choices of sharding, and keeps the one whose busiest rank has the least to do.
class Planner {
 public:
  Planner(Tables const& tables, PlannerOptions const& options);
  EmbeddingPlan plan();

 private:
  static constexpr std::size_t max_combinations = 10'000;

  [[nodiscard]] ShardingChoice choice_of(Table const& table, TableSharding sharding) const;
  [[nodiscard]] std::vector<ShardingChoice> choices_for(Table const& table) const;
  void consider(Proposal const& proposal);

  /// False if there are too many, for these ranks.
  bool try_every_combination();

  /// Starts from each table's cheapest choice, and keeps moving the table with the largest block on
  /// to its next. After the first few moves, only some are tried, which keeps large jobs quick to
  /// plan.
  template <class Cost>
  void try_greedily(Cost cost_of) {
    std::vector<Proposal> untried(choices_.size());
    Proposal proposal(choices_.size());
    std::priority_queue<std::tuple<double, double, std::ptrdiff_t>> largest;
    auto const move_on = [&](std::size_t t) {
      proposal[t] = untried[t].back();
      untried[t].pop_back();
      if (untried[t].empty()) return;
      largest.emplace(proposal[t]->block.bytes(), proposal[t]->total_bytes(),
                      -static_cast<std::ptrdiff_t>(t));
    };
    for (std::size_t t = 0; t < choices_.size(); ++t) {
      for (ShardingChoice const& choice : choices_[t]) untried[t].push_back(&choice);
      std::ranges::sort(untried[t], std::greater{},
                        [&](auto const* choice) { return std::pair{cost_of(*choice), choice}; });
      move_on(t);
    }
    for (std::size_t moves = 0, next_try = 0;; ++moves) {
      if (moves == next_try || largest.empty()) {
        consider(proposal);
        next_try += 1 + moves / 16;
      }
      if (largest.empty()) return;
      auto const t = static_cast<std::size_t>(-std::get<2>(largest.top()));
      largest.pop();
      move_on(t);
    }
  }

  /// A table that cannot take a sharding takes its smallest blocks instead.
  void try_each_sharding();
  static ShardingChoice const& finest(std::vector<ShardingChoice> const& choices);

  /// What a rank needs, to a thousandth, if every table takes its smallest blocks.
  [[nodiscard]] double least_capacity() const;
  [[nodiscard]] OutOfMemoryError failure() const;

  Tables const& tables_;
  CostModel model_;
  /// By table.
  std::vector<std::vector<ShardingChoice>> choices_;
  std::optional<std::vector<TablePlan>> best_;
  double best_cost_ = 0;
};

}  // namespace detail

/// The plan that fits and whose busiest rank has the least to do, of those that are tried. It does
/// not communicate, and equal arguments give equal plans.
/// @throws OutOfMemoryError with the shortfall, or with the constraint that is to blame.
inline EmbeddingPlan plan_tables(Tables const& tables, PlannerOptions const& options = {}) {
  return detail::Planner{tables, options}.plan();
}

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/embedding/planner.ipp>
#endif
