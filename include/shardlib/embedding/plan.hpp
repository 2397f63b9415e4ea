#pragma once

#include <shardlib/embedding/tables.hpp>
#include <shardlib/kernels/row_codec.hpp>

#include <span>
#include <string>
#include <vector>

namespace shardlib {

/// Where one table lies.
struct TablePlan {
  std::string table;                                   ///< Its name among the `Tables`.
  TableSharding sharding = TableSharding::table_wise;  ///< `table_wise` needs exactly one rank.
  /// The rank of each block, which are cut as `ChunkSpec` cuts. Leave it empty for `data_parallel`,
  /// and for `row_wise` over all ranks in order.
  std::vector<int> ranks{};

  /// As written, so an empty list of ranks differs from one that lists all.
  friend bool operator==(TablePlan const& a, TablePlan const& b);
};

/// What the planner expects of one rank.
struct RankLoad {
  /// @{
  /// Weights and optimizer state, and what lookups need beside them.
  std::uint64_t table_bytes = 0;
  std::uint64_t lookup_bytes = 0;
  /// @}
  double cost_ms = 0;  ///< For a micro-batch's lookups, forward and backward. An estimate.

  /// What must fit in the rank's share of memory.
  [[nodiscard]] std::uint64_t bytes() const { return table_bytes + lookup_bytes; }
};

/// Where each table lies, and how its rows travel. It can be written by hand.
struct EmbeddingPlan {
  int ranks = 1;                    ///< Must be the size of the group that it is used on.
  std::vector<TablePlan> tables{};  ///< Each declared table once, in any order.
  /// @{
  /// For looked-up rows, and for their gradients.
  RowCodec forward{};
  RowCodec backward{};
  /// @}
  /// For each rank, from `plan_tables` or `estimate_loads`. Sharding ignores it.
  std::vector<RankLoad> loads{};

  /// The loads do not count.
  friend bool operator==(EmbeddingPlan const& a, EmbeddingPlan const& b);
};

namespace detail {

/// Such as "0-3, 7".
std::string describe_ranks(std::span<int const> ranks);
std::string megabytes(double bytes);

void require_sound(RowCodec const& codec);

/// In the order of the tables.
/// @throws UsageError unless the plan has each of them once, and no other.
std::vector<TablePlan const*> match(Tables const& tables, EmbeddingPlan const& plan);

}  // namespace detail

/// A table of the tables, and one of the ranks if their loads are known.
std::string to_string(EmbeddingPlan const& plan);

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/embedding/plan.ipp>
#endif
