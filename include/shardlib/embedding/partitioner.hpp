#pragma once

#include <shardlib/embedding/cost_model.hpp>

#include <algorithm>
#include <numeric>
#include <optional>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

namespace shardlib::detail {

/// One way to shard one table.
struct ShardingChoice {
  /// Each block but those of the last rows.
  PlannedBlock planned;
  /// The blocks of columns, or the replicas.
  Index copies;
  /// The load of such a block, and that of one with the last rows.
  BlockLoad block;
  BlockLoad last;
  /// What the table's lookups take on every rank.
  double sender_bytes;

  [[nodiscard]] Index blocks() const { return planned.row_blocks * copies; }
  [[nodiscard]] BlockLoad const& load_of(Index row_block) const {
    return row_block + 1 == planned.row_blocks ? last : block;
  }
  [[nodiscard]] double block_bytes() const { return block.bytes(); }
  [[nodiscard]] double total_bytes() const {
    double const each = block.bytes() + block.home_bytes;
    return (each * static_cast<double>(planned.row_blocks - 1) + last.bytes() + last.home_bytes) *
           static_cast<double>(copies);
  }
  [[nodiscard]] double total_cost() const { return block.cost_ms * static_cast<double>(blocks()); }
  [[nodiscard]] bool is_on_all_ranks() const {
    return planned.sharding == TableSharding::row_wise ||
           planned.sharding == TableSharding::data_parallel;
  }
};

/// A choice for each table.
using Proposal = std::vector<ShardingChoice const*>;

/// Gives each block of a proposal a rank. Tables that span all ranks go first, and then the rest
/// from the largest down, each block to the rank with the least cost that has room.
class Partitioner {
 public:
  Partitioner(CostModel const& model, Proposal const& proposal, TableRoom capacity)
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
    std::vector<BlockLoad> steps(costs_.size() + 1);
    for (ShardingChoice const* const choice : proposal) {
      steps[0].lookup_bytes += choice->sender_bytes;
      if (!choice->is_on_all_ranks()) continue;
      auto const end = static_cast<std::size_t>(choice->blocks());
      steps[0].add(choice->block);
      steps[end - 1].add(choice->block, -1);
      steps[end - 1].add(choice->last);
      steps[end].add(choice->last, -1);
    }
    BlockLoad sum;
    for (int rank = 0; rank < std::ssize(costs_); ++rank) {
      sum.add(steps[static_cast<std::size_t>(rank)]);
      if (!has_room(rank, sum)) return false;
      charge(rank, sum);
    }
    return true;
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
    return std::ranges::all_of(order,
                               [&](std::size_t table) { return place(table, *proposal[table]); });
  }

  bool place(std::size_t table, ShardingChoice const& choice) {
    TableSharding const sharding = choice.planned.sharding;
    if (sharding == TableSharding::table_column_wise) return place_columns_on_host(table, choice);
    bool const cuts_rows =
        sharding == TableSharding::table_row_wise || sharding == TableSharding::grid;
    for (Index column = 0; column < choice.copies; ++column) {
      if (!(cuts_rows ? place_rows_on_host(table, choice)
                      : place_among({0, std::ssize(costs_)}, table, choice.block)))
        return false;
    }
    return true;
  }

  bool place_among(Range ranks, std::size_t table, BlockLoad const& load) {
    auto const found = std::ranges::find_if(by_cost_, [&](Key const& key) {
      int const rank = std::get<2>(key);
      return ranks.begin <= rank && rank < ranks.end && has_room(rank, load);
    });
    if (found == by_cost_.end()) return false;
    put(table, std::get<2>(*found), load);
    return true;
  }

  bool place_rows_on_host(std::size_t table, ShardingChoice const& choice) {
    std::optional<int> const host = cheapest_host([&](int first) {
      for (int block = 0; block < choice.planned.row_blocks; ++block) {
        if (!has_room(first + block, choice.load_of(block))) return false;
      }
      return true;
    });
    for (int block = 0; host && block < choice.planned.row_blocks; ++block)
      put(table, *host + block, choice.load_of(block));
    return host.has_value();
  }

  bool place_columns_on_host(std::size_t table, ShardingChoice const& choice) {
    std::optional<int> const host = cheapest_host([&](int first) {
      Index held = 0;
      for (int rank = first; rank < first + local_; ++rank) {
        for (BlockLoad sum = choice.block; held < choice.copies && has_room(rank, sum); ++held)
          sum.add(choice.block);
      }
      return held == choice.copies;
    });
    for (Index column = 0; host && column < choice.copies; ++column) {
      if (!place_among({*host, *host + local_}, table, choice.block)) return false;
    }
    return host.has_value();
  }

  /// The first rank of the host that has the least cost, among those whose first rank `suits`.
  template <class Suits>
  [[nodiscard]] std::optional<int> cheapest_host(Suits suits) const {
    std::optional<int> best;
    double least = 0;
    for (int first = 0; first < std::ssize(costs_); first += local_) {
      double const cost =
          std::accumulate(costs_.begin() + first, costs_.begin() + first + local_, 0.0);
      if ((best && cost >= least) || !suits(first)) continue;
      best = first;
      least = cost;
    }
    return best;
  }

  [[nodiscard]] bool has_room(int rank, BlockLoad const& load) const {
    return room_[static_cast<std::size_t>(rank)].holds(load.room());
  }

  void charge(int rank, BlockLoad const& load) {
    costs_[static_cast<std::size_t>(rank)] += load.cost_ms;
    room_[static_cast<std::size_t>(rank)].memory -= load.bytes();
    room_[static_cast<std::size_t>(rank)].home -= load.home_bytes;
  }

  void put(std::size_t table, int rank, BlockLoad const& load) {
    auto node = by_cost_.extract(key_of(rank));
    charge(rank, load);
    node.value() = key_of(rank);
    by_cost_.insert(std::move(node));
    ranks_[table].push_back(rank);
  }

  int local_;  ///< The ranks of a host.
  /// For each rank, the milliseconds that it has been given and the bytes that it has left.
  std::vector<double> costs_;
  std::vector<TableRoom> room_;
  std::set<Key> by_cost_;
  std::vector<std::vector<int>> ranks_;
  bool fits_ = false;
};

}  // namespace shardlib::detail
