#pragma once

#include <shardlib/embedding/cost_model.hpp>

#include <optional>
#include <set>
#include <tuple>
#include <vector>

namespace shardlib::detail {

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
  Partitioner(CostModel const& model, Proposal const& proposal, double capacity);

  /// The greatest cost of a rank, if everything fits.
  [[nodiscard]] std::optional<double> cost() const;

  /// The rank of each of a table's blocks. It is empty for a table that spans all ranks.
  [[nodiscard]] std::vector<int> const& ranks_of(std::size_t table) const { return ranks_[table]; }

 private:
  /// A rank's cost, its place within its host, and its number. Ranks of equal cost thus fill evenly
  /// across hosts.
  using Key = std::tuple<double, int, int>;

  [[nodiscard]] Key key_of(int rank) const {
    return {costs_[static_cast<std::size_t>(rank)], rank % local_, rank};
  }

  /// It uses running sums, so that its work does not grow with tables times ranks. Like the others,
  /// it returns whether there was room.
  bool place_on_all_ranks(Proposal const& proposal);
  bool place_others(Proposal const& proposal);
  bool place_freely(std::size_t table, ShardingChoice const& choice);
  bool place_on_host(std::size_t table, ShardingChoice const& choice);

  [[nodiscard]] bool has_room(int rank, BlockLoad const& load) const {
    return room_[static_cast<std::size_t>(rank)] >= load.bytes();
  }

  void put(std::size_t table, int rank, BlockLoad const& load);

  int local_;  ///< The ranks of a host.
  /// For each rank, the milliseconds that it has been given and the bytes that it has left.
  std::vector<double> costs_;
  std::vector<double> room_;
  std::set<Key> by_cost_;
  std::vector<std::vector<int>> ranks_;
  bool fits_ = false;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/embedding/partitioner.ipp>
#endif
