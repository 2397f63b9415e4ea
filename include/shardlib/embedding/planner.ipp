#pragma once

#include <shardlib/embedding/partitioner.hpp>
#include <shardlib/embedding/planner.hpp>

#include <algorithm>
#include <functional>
#include <optional>
#include <queue>
#include <utility>
#include <vector>

namespace shardlib::detail {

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

  /// Returns false, having tried none, if there are too many to try on this many ranks.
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

  /// Tries each sharding on all tables at once. One that cannot take it takes its smallest blocks.
  void try_each_sharding();
  static ShardingChoice const& finest(std::vector<ShardingChoice> const& choices);

  /// The bytes that a rank needs, to a thousandth of its shortfall, if every table takes its
  /// smallest blocks.
  [[nodiscard]] double least_capacity() const;
  [[nodiscard]] OutOfMemoryError failure() const;

  Tables const& tables_;
  CostModel model_;
  /// For each table, the ways in which it may be sharded.
  std::vector<std::vector<ShardingChoice>> choices_;
  std::optional<std::vector<TablePlan>> best_;
  double best_cost_ = 0;
};

SHARDLIB_BODY Index column_block_width(Index width, Index min_partition) {
  for (Index block = round_up(std::min(min_partition, width), Index{4}); block <= width / 2;
       block += 4) {
    if (width % block == 0) return block;
  }
  return width;
}

SHARDLIB_BODY Planner::Planner(Tables const& tables, PlannerOptions const& options)
    : tables_{tables}, model_{options} {
  for (Table const& table : tables.all()) choices_.push_back(choices_for(table));
}

SHARDLIB_BODY EmbeddingPlan Planner::plan() {
  PlannerOptions const& options = model_.options();
  if (model_.capacity() < 0) {
    throw OutOfMemoryError("the dense model leaves no memory for tables: it takes ",
                           megabytes(static_cast<double>(options.dense_bytes)), " of each rank's ",
                           megabytes(model_.capacity() + static_cast<double>(options.dense_bytes)),
                           ", so a rank is short by ", megabytes(-model_.capacity()),
                           ". Lower the reservation, or shard it further.");
  }
  if (!try_every_combination()) {
    try_greedily([](ShardingChoice const& choice) { return choice.block.cost_ms; });
    try_greedily([](ShardingChoice const& choice) { return choice.total_cost(); });
    try_each_sharding();
  }
  if (!best_) throw failure();
  EmbeddingPlan made{options.ranks, *best_, options.forward, options.backward};
  made.loads = estimate_loads(tables_, made, options);
  return made;
}

SHARDLIB_BODY ShardingChoice Planner::choice_of(Table const& table, TableSharding sharding) const {
  Index const ranks = model_.options().ranks;
  bool const is_replicated = sharding == TableSharding::data_parallel;
  Index const cuts = sharding == TableSharding::row_wise         ? ranks
                     : sharding == TableSharding::table_row_wise ? model_.ranks_per_host()
                                                                 : 1;
  Index const rows = ceil_div(table.rows, cuts);
  Index const row_blocks = ceil_div(table.rows, rows);
  Index const width = sharding == TableSharding::column_wise
                          ? column_block_width(table.width, table.constraints.min_partition)
                          : table.width;
  Index const copies = is_replicated ? ranks : table.width / width;
  return {sharding, row_blocks * copies, model_.block(table, sharding, rows, width, row_blocks),
          model_.block(table, sharding, table.rows - (row_blocks - 1) * rows, width, row_blocks),
          model_.sender_bytes(table, row_blocks, copies, is_replicated)};
}

SHARDLIB_BODY std::vector<ShardingChoice> Planner::choices_for(Table const& table) const {
  std::vector<TableSharding> const& allowed = table.constraints.shardings;
  std::vector<ShardingChoice> choices;
  for (auto const sharding :
       {TableSharding::table_wise, TableSharding::row_wise, TableSharding::column_wise,
        TableSharding::table_row_wise, TableSharding::data_parallel}) {
    if (!allowed.empty() && std::ranges::count(allowed, sharding) == 0) continue;
    ShardingChoice const choice = choice_of(table, sharding);
    // Unless it is asked for, a choice that comes to the same as another is left out.
    bool const is_repeat =
        sharding != TableSharding::table_wise &&
        (choice.blocks == 1 || (sharding == TableSharding::table_row_wise &&
                                model_.ranks_per_host() == model_.options().ranks));
    if (!allowed.empty() || !is_repeat) choices.push_back(choice);
  }
  return choices;
}

SHARDLIB_BODY void Planner::consider(Proposal const& proposal) {
  Partitioner const partition{model_, proposal, model_.capacity()};
  std::optional<double> const cost = partition.cost();
  if (!cost || (best_ && *cost >= best_cost_)) return;
  best_cost_ = *cost;
  best_.emplace();
  for (std::size_t t = 0; t < proposal.size(); ++t) {
    best_->push_back({tables_.all()[t].name, proposal[t]->sharding, partition.ranks_of(t)});
  }
}

SHARDLIB_BODY bool Planner::try_every_combination() {
  std::size_t const limit =
      std::min(max_combinations, 2'000'000 / static_cast<std::size_t>(model_.options().ranks));
  std::size_t count = 1;
  for (auto const& choices : choices_) count = std::min(count * choices.size(), limit + 1);
  if (count > limit) return false;
  Proposal proposal(choices_.size());
  for (std::size_t number = 0; number < count; ++number) {
    for (std::size_t t = 0, rest = number; t < choices_.size(); rest /= choices_[t++].size()) {
      proposal[t] = &choices_[t][rest % choices_[t].size()];
    }
    consider(proposal);
  }
  return true;
}

SHARDLIB_BODY void Planner::try_each_sharding() {
  for (std::size_t kind = 0; kind < table_sharding_names.size(); ++kind) {
    Proposal proposal;
    for (auto const& choices : choices_) {
      auto const found =
          std::ranges::find(choices, static_cast<TableSharding>(kind), &ShardingChoice::sharding);
      proposal.push_back(found != choices.end() ? &*found : &finest(choices));
    }
    consider(proposal);
  }
}

SHARDLIB_BODY ShardingChoice const& Planner::finest(std::vector<ShardingChoice> const& choices) {
  return *std::ranges::min_element(choices, {},
                                   [](auto const& choice) { return choice.block.bytes(); });
}

SHARDLIB_BODY double Planner::least_capacity() const {
  Proposal proposal;
  for (auto const& choices : choices_) proposal.push_back(&finest(choices));
  auto const fits = [&](double capacity) {
    return Partitioner{model_, proposal, capacity}.cost().has_value();
  };
  double low = model_.capacity();
  double high = low + 1;
  while (!fits(high)) low = std::exchange(high, 2 * high);
  while (high - low > 1 + (high - model_.capacity()) / 1000) {
    double const middle = (low + high) / 2;
    if (middle == low || middle == high) break;
    if (fits(middle)) {
      high = middle;
    } else {
      low = middle;
    }
  }
  return high;
}

SHARDLIB_BODY OutOfMemoryError Planner::failure() const {
  auto const ranks = static_cast<double>(model_.options().ranks);
  double const capacity = model_.capacity();
  double tables = 0;
  double lookups = 0;
  std::size_t largest = 0;
  std::size_t coarsest = 0;
  auto const whole_bytes = [&](std::size_t t) {
    return choice_of(tables_.all()[t], TableSharding::table_wise).block.table_bytes;
  };
  for (std::size_t t = 0; t < choices_.size(); ++t) {
    ShardingChoice const whole = choice_of(tables_.all()[t], TableSharding::table_wise);
    tables += whole.block.table_bytes;
    lookups += whole.block.lookup_bytes + ranks * whole.sender_bytes;
    if (whole_bytes(t) > whole_bytes(largest)) largest = t;
    if (finest(choices_[t]).block.bytes() > finest(choices_[coarsest]).block.bytes()) coarsest = t;
  }
  if (tables + lookups > ranks * capacity) {
    bool const tables_fit = tables <= ranks * capacity;
    return OutOfMemoryError(
        "the tables do not fit: with their optimizer state they need ", megabytes(tables),
        ", and lookups ", megabytes(lookups), " more, but ", model_.options().ranks,
        " rank(s) have ", megabytes(ranks * capacity), " for them",
        describe_dense(model_.options()), ". The ", tables_fit ? "two together" : "tables alone",
        " are short by ", megabytes(tables + (tables_fit ? lookups : 0) - ranks * capacity),
        ". The largest is ", quote(tables_.all()[largest].name), ", of ",
        megabytes(whole_bytes(largest)),
        ". Use more ranks, a narrower dtype, a leaner optimizer or a smaller batch.");
  }
  Table const& table = tables_.all()[coarsest];
  ShardingChoice const& best = finest(choices_[coarsest]);
  return OutOfMemoryError(
      "no plan fits, though the ranks have enough memory in all. The largest block is of ",
      quote(table.name),
      table.constraints.shardings.empty()
          ? ""
          : concat(", whose constraints allow only ", join(table.constraints.shardings)),
      ": it needs ", megabytes(best.block.bytes()), " of a rank's ", megabytes(capacity),
      describe_dense(model_.options()), ". With all that it holds, the fullest rank is short by ",
      megabytes(least_capacity() - capacity),
      ". Allow row_wise, lower min_partition, or use more ranks.");
}

SHARDLIB_BODY EmbeddingPlan plan_on_hosts(Tables const& tables, PlannerOptions options,
                                          std::optional<MeshShape> const& hosts) {
  if (options.ranks_per_host) return plan_tables(tables, options);
  options.ranks_per_host = hosts ? hosts->axes.back().size : 1;
  EmbeddingPlan plan = plan_tables(tables, options);
  if (!hosts || hosts->ranks.empty()) return plan;
  // The planner has numbered the places of the grid, to which the launcher dealt other ranks.
  for (TablePlan& each : plan.tables) {
    for (int& place : each.ranks) place = hosts->rank_at(place);
    if (each.sharding == TableSharding::row_wise) each.ranks = hosts->ranks;
  }
  plan.loads = estimate_loads(tables, plan, options);
  return plan;
}

}  // namespace shardlib::detail

namespace shardlib {

SHARDLIB_BODY EmbeddingPlan plan_tables(Tables const& tables, PlannerOptions const& options) {
  return detail::Planner{tables, options}.plan();
}

}  // namespace shardlib
