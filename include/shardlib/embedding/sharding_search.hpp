#pragma once

#include <shardlib/embedding/partitioner.hpp>

#include <algorithm>
#include <functional>
#include <optional>
#include <queue>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

namespace shardlib::detail {

/// Proposes choices of sharding, and keeps the one whose busiest rank has the least to do.
class ShardingSearch {
 public:
  /// For each table, the ways in which it may be sharded.
  using Choices = std::vector<std::span<ShardingChoice const>>;

  ShardingSearch(CostModel const& model, Choices choices, TableRoom capacity)
      : model_{model}, choices_{std::move(choices)}, capacity_{capacity} {
    for (auto const& each : choices_) {
      finest_.push_back(&*std::ranges::min_element(each, {}, [](ShardingChoice const& choice) {
        return choice.block.bytes() + choice.block.home_bytes;
      }));
    }
  }

  /// For each table, the choice that has the smallest blocks.
  [[nodiscard]] Proposal const& finest() const { return finest_; }

  /// The best of many proposals, if any fits.
  std::optional<Proposal> best() {
    if (!try_every_combination()) {
      try_greedily([](ShardingChoice const& choice) { return choice.block.cost_ms; });
      try_greedily([](ShardingChoice const& choice) { return choice.total_cost(); });
      for (std::size_t kind = 0; kind < table_sharding_names.size(); ++kind)
        consider(all_of_kind(kind));
    }
    return best_cost_ ? std::optional{best_} : std::nullopt;
  }

  /// Whether one of a few proposals fits, all of which `best` tries too.
  [[nodiscard]] bool fits_plainly() const {
    for (std::size_t kind = 0; kind < table_sharding_names.size(); ++kind) {
      if (Partitioner{model_, all_of_kind(kind), capacity_}.cost()) return true;
    }
    return false;
  }

 private:
  void consider(Proposal const& proposal) {
    std::optional<double> const cost = Partitioner{model_, proposal, capacity_}.cost();
    if (!cost || (best_cost_ && *cost >= *best_cost_)) return;
    best_cost_ = cost;
    best_ = proposal;
  }

  /// Returns false, having tried none, if there are too many to try on this many ranks.
  bool try_every_combination() {
    auto const limit =
        static_cast<std::size_t>(std::min(10'000, 2'000'000 / model_.options().ranks));
    std::size_t count = 1;
    for (auto const& choices : choices_) count = std::min(count * choices.size(), limit + 1);
    if (count > limit) return false;
    Proposal proposal(choices_.size());
    for (std::size_t number = 0; number < count; ++number) {
      for (std::size_t t = 0, rest = number; t < choices_.size(); rest /= choices_[t++].size())
        proposal[t] = &choices_[t][rest % choices_[t].size()];
      consider(proposal);
    }
    return true;
  }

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

  /// One sharding for all tables at once. One that cannot take it takes its smallest blocks.
  [[nodiscard]] Proposal all_of_kind(std::size_t kind) const {
    Proposal proposal = finest_;
    for (std::size_t t = 0; t < choices_.size(); ++t) {
      for (ShardingChoice const& choice : choices_[t])
        if (choice.planned.sharding == static_cast<TableSharding>(kind)) proposal[t] = &choice;
    }
    return proposal;
  }

  CostModel const& model_;
  Choices choices_;
  TableRoom capacity_;
  Proposal finest_;
  Proposal best_;
  std::optional<double> best_cost_;
};

}  // namespace shardlib::detail
