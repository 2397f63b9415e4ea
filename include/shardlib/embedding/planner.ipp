#pragma once

#include <shardlib/embedding/planner.hpp>

#include <algorithm>
#include <functional>
#include <numeric>
#include <optional>
#include <queue>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

namespace shardlib {
namespace detail {

/// One way to shard one table.
struct ShardingChoice {
  TableSharding sharding;
  Index blocks;
  /// The load of each block but the last, and that of the last.
  BlockLoad block;
  BlockLoad last;
  /// What the table's lookups take on every rank.
  double sender_bytes;

  [[nodiscard]] BlockLoad const& load_of(Index index) const {
    return index + 1 == blocks ? last : block;
  }
  [[nodiscard]] double block_bytes() const { return block.bytes(); }
  [[nodiscard]] double total_bytes() const {
    return block.bytes() * static_cast<double>(blocks - 1) + last.bytes();
  }
  [[nodiscard]] double total_cost() const { return block.cost_ms * static_cast<double>(blocks); }
  [[nodiscard]] bool is_on_all_ranks() const {
    return sharding == TableSharding::row_wise || sharding == TableSharding::data_parallel;
  }
};

/// A choice for each table.
using Proposal = std::vector<ShardingChoice const*>;

/// Gives each block of a proposal a rank. Tables that span all ranks go first, and then the rest
/// from the largest down, each block to the rank with the least cost that has room.
class Partitioner {
 public:
  Partitioner(CostModel const& model, Proposal const& proposal, double capacity)
      : local_{model.ranks_per_host()},
        costs_(static_cast<std::size_t>(model.options().ranks)),
        room_(costs_.size(), capacity),
        ranks_(proposal.size()) {
    fits_ = place_on_all_ranks(proposal) && place_others(proposal);
  }

  /// The greatest cost of a rank, if everything fits.
  [[nodiscard]] std::optional<double> cost() const {
    return fits_ ? std::optional{std::ranges::max(costs_)} : std::nullopt;
  }

  /// The rank of each of a table's blocks. It is empty for a table that spans all ranks.
  [[nodiscard]] std::vector<int> const& ranks_of(std::size_t table) const { return ranks_[table]; }

 private:
  /// A rank's cost, its place within its host, and its number. Ranks of equal cost thus fill evenly
  /// across hosts.
  using Key = std::tuple<double, int, int>;

  [[nodiscard]] Key key_of(int rank) const {
    return {costs_[static_cast<std::size_t>(rank)], rank % local_, rank};
  }

  /// It uses running sums, so that its work does not grow with tables times ranks. Like the other
  /// `place_` functions, it returns whether there was room.
  bool place_on_all_ranks(Proposal const& proposal) {
    std::vector<double> byte_steps(costs_.size() + 1);
    std::vector<double> cost_steps(costs_.size() + 1);
    for (ShardingChoice const* const choice : proposal) {
      byte_steps[0] += choice->sender_bytes;
      if (!choice->is_on_all_ranks()) continue;
      auto const end = static_cast<std::size_t>(choice->blocks);
      byte_steps[0] += choice->block.bytes();
      byte_steps[end - 1] += choice->last.bytes() - choice->block.bytes();
      byte_steps[end] -= choice->last.bytes();
      cost_steps[0] += choice->block.cost_ms;
      cost_steps[end] -= choice->block.cost_ms;
    }
    double bytes = 0;
    double cost = 0;
    for (std::size_t rank = 0; rank < costs_.size(); ++rank) {
      room_[rank] -= bytes += byte_steps[rank];
      costs_[rank] = cost += cost_steps[rank];
    }
    return std::ranges::min(room_) >= 0;
  }

  bool place_others(Proposal const& proposal) {
    std::vector<std::size_t> order;
    for (std::size_t table = 0; table < proposal.size(); ++table) {
      if (!proposal[table]->is_on_all_ranks()) order.push_back(table);
    }
    std::ranges::sort(order, {}, [&](std::size_t table) {
      return std::pair{-proposal[table]->total_bytes(), table};
    });
    for (int rank = 0; !order.empty() && rank < std::ssize(costs_); ++rank)
      by_cost_.insert(key_of(rank));
    return std::ranges::all_of(order, [&](std::size_t table) {
      ShardingChoice const& choice = *proposal[table];
      return choice.sharding == TableSharding::table_row_wise ? place_on_host(table, choice)
                                                              : place_freely(table, choice);
    });
  }

  bool place_freely(std::size_t table, ShardingChoice const& choice) {
    for (Index block = 0; block < choice.blocks; ++block) {
      auto const found = std::ranges::find_if(by_cost_, [&](Key const& key) {
        return has_room(std::get<2>(key), choice.load_of(block));
      });
      if (found == by_cost_.end()) return false;
      put(table, std::get<2>(*found), choice.load_of(block));
    }
    return true;
  }

  bool place_on_host(std::size_t table, ShardingChoice const& choice) {
    int best = -1;
    double least = 0;
    for (int first = 0; first < std::ssize(costs_); first += local_) {
      double const cost =
          std::accumulate(costs_.begin() + first, costs_.begin() + first + local_, 0.0);
      bool fits = best < 0 || cost < least;
      for (int block = 0; fits && block < choice.blocks; ++block)
        fits = has_room(first + block, choice.load_of(block));
      if (fits) std::tie(best, least) = std::pair{first, cost};
    }
    for (int block = 0; best >= 0 && block < choice.blocks; ++block)
      put(table, best + block, choice.load_of(block));
    return best >= 0;
  }

  [[nodiscard]] bool has_room(int rank, BlockLoad const& load) const {
    return room_[static_cast<std::size_t>(rank)] >= load.bytes();
  }

  void put(std::size_t table, int rank, BlockLoad const& load) {
    auto node = by_cost_.extract(key_of(rank));
    costs_[static_cast<std::size_t>(rank)] += load.cost_ms;
    room_[static_cast<std::size_t>(rank)] -= load.bytes();
    node.value() = key_of(rank);
    by_cost_.insert(std::move(node));
    ranks_[table].push_back(rank);
  }

  int local_;  ///< The ranks of a host.
  /// For each rank, the milliseconds that it has been given and the bytes that it has left.
  std::vector<double> costs_;
  std::vector<double> room_;
  std::set<Key> by_cost_;
  std::vector<std::vector<int>> ranks_;
  bool fits_ = false;
};

/// Proposes choices of sharding, and keeps the one whose busiest rank has the least to do.
class Planner {
 public:
  Planner(Tables const& tables, PlannerOptions const& options) : tables_{tables}, model_{options} {
    for (Table const& table : tables.all()) choices_.push_back(choices_for(table));
    for (auto const& choices : choices_)
      finest_.push_back(&*std::ranges::min_element(choices, {}, &ShardingChoice::block_bytes));
  }

  EmbeddingPlan plan() {
    PlannerOptions const& options = model_.options();
    if (model_.capacity() < 0) {
      throw OutOfMemoryError(
          "the dense model leaves no memory for tables: it takes ",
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
    if (!best_cost_) throw failure();
    EmbeddingPlan made{options.ranks, best_, options.forward, options.backward};
    made.loads = estimate_loads(tables_, made, options);
    return made;
  }

 private:
  [[nodiscard]] ShardingChoice choice_of(Table const& table, TableSharding sharding) const {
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

  [[nodiscard]] std::vector<ShardingChoice> choices_for(Table const& table) const {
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

  void consider(Proposal const& proposal) {
    Partitioner const partition{model_, proposal, model_.capacity()};
    std::optional<double> const cost = partition.cost();
    if (!cost || (best_cost_ && *cost >= *best_cost_)) return;
    best_cost_ = cost;
    best_.clear();
    for (std::size_t t = 0; t < proposal.size(); ++t)
      best_.push_back({tables_.all()[t].name, proposal[t]->sharding, partition.ranks_of(t)});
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

  /// Tries each sharding on all tables at once. One that cannot take it takes its smallest blocks.
  void try_each_sharding() {
    for (std::size_t kind = 0; kind < table_sharding_names.size(); ++kind) {
      Proposal proposal = finest_;
      for (std::size_t t = 0; t < choices_.size(); ++t) {
        for (ShardingChoice const& choice : choices_[t])
          if (choice.sharding == static_cast<TableSharding>(kind)) proposal[t] = &choice;
      }
      consider(proposal);
    }
  }

  /// The bytes that a rank needs, to a thousandth of its shortfall, if every table takes its
  /// smallest blocks.
  [[nodiscard]] double least_capacity() const {
    auto const fits = [&](double capacity) {
      return Partitioner{model_, finest_, capacity}.cost().has_value();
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

  [[nodiscard]] OutOfMemoryError failure() const {
    auto const ranks = static_cast<double>(model_.options().ranks);
    double const capacity = model_.capacity();
    double tables = 0;
    double lookups = 0;
    std::vector<double> sizes;
    for (Table const& table : tables_.all()) {
      ShardingChoice const whole = choice_of(table, TableSharding::table_wise);
      tables += sizes.emplace_back(whole.block.table_bytes);
      lookups += whole.block.lookup_bytes + ranks * whole.sender_bytes;
    }
    if (tables + lookups > ranks * capacity) {
      auto const largest = std::ranges::max_element(sizes);
      bool const tables_fit = tables <= ranks * capacity;
      return OutOfMemoryError(
          "the tables do not fit: with their optimizer state they need ", megabytes(tables),
          ", and lookups ", megabytes(lookups), " more, but ", model_.options().ranks,
          " rank(s) have ", megabytes(ranks * capacity), " for them",
          describe_dense(model_.options()), ". The ", tables_fit ? "two together" : "tables alone",
          " are short by ", megabytes(tables + (tables_fit ? lookups : 0) - ranks * capacity),
          ". The largest is ", quote(tables_.all()[largest - sizes.begin()].name), ", of ",
          megabytes(*largest),
          ". Use more ranks, a narrower dtype, a leaner optimizer or a smaller batch.");
    }
    auto const coarsest = std::ranges::max_element(finest_, {}, &ShardingChoice::block_bytes);
    Table const& table = tables_.all()[coarsest - finest_.begin()];
    return OutOfMemoryError(
        "no plan fits, though the ranks have enough memory in all. The largest block is of ",
        quote(table.name),
        table.constraints.shardings.empty()
            ? ""
            : concat(", whose constraints allow only ", join(table.constraints.shardings)),
        ": it needs ", megabytes((*coarsest)->block_bytes()), " of a rank's ", megabytes(capacity),
        describe_dense(model_.options()), ". With all that it holds, the fullest rank is short by ",
        megabytes(least_capacity() - capacity),
        ". Allow row_wise, lower min_partition, or use more ranks.");
  }

  Tables const& tables_;
  CostModel model_;
  /// For each table, the ways in which it may be sharded.
  std::vector<std::vector<ShardingChoice>> choices_;
  /// For each table, the choice that has the smallest blocks.
  Proposal finest_;
  std::vector<TablePlan> best_;
  std::optional<double> best_cost_;
};

SHARDLIB_BODY Index column_block_width(Index width, Index min_partition) {
  for (Index block = round_up(std::min(min_partition, width), Index{4}); block <= width / 2;
       block += 4) {
    if (width % block == 0) return block;
  }
  return width;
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

}  // namespace detail

SHARDLIB_BODY EmbeddingPlan plan_tables(Tables const& tables, PlannerOptions const& options) {
  return detail::Planner{tables, options}.plan();
}

}  // namespace shardlib
