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
  /// and for `row_wise` over all ranks in order. A `grid` lists the blocks of its first columns
  /// from top to bottom, then those of the next columns, and so on.
  std::vector<int> ranks{};
  /// The blocks across a `grid`, which must divide the number of its `ranks`. Others leave it at 1.
  int column_blocks = 1;
  TableHome home = TableHome::memory;  ///< Where its rows live.
  /// The rows that each block caches, or more if a step needs more. It is 0 if the home is
  /// `memory`.
  Index cache_rows = 0;

  /// Compares them as written, so an empty list of ranks differs from one that lists all.
  friend bool operator==(TablePlan const&, TablePlan const&) = default;
};

/// What the planner expects of one rank.
struct RankLoad {
  /// @{
  /// The bytes of weights and optimizer state, or of their caches, and those that lookups need
  /// beside them.
  std::uint64_t table_bytes = 0;
  std::uint64_t lookup_bytes = 0;
  /// @}
  double cost_ms = 0;  ///< The estimated time of a micro-batch's lookups, there and back.
  /// The bytes in homes behind its memory: in the host's memory, or in files.
  std::uint64_t home_bytes = 0;

  /// What must fit in the rank's share of memory.
  [[nodiscard]] std::uint64_t bytes() const { return table_bytes + lookup_bytes; }
};

/// Where each table lies, and how its rows travel. It can be written by hand.
struct EmbeddingPlan {
  int ranks = 1;                    ///< Must be the size of the group that it is used on.
  std::vector<TablePlan> tables{};  ///< Each declared table once, in any order.
  /// @{
  /// How looked-up rows travel, and how their gradients do.
  RowCodec forward{};
  RowCodec backward{};
  /// @}
  /// Each rank's load, from `plan_tables` or `estimate_loads`. Sharding ignores it.
  std::vector<RankLoad> loads{};

  /// Compares all but the loads.
  friend bool operator==(EmbeddingPlan const& a, EmbeddingPlan const& b);
};

namespace detail {

/// Lists ranks in runs, such as "0-3, 7".
std::string describe_ranks(std::span<int const> ranks);
std::string megabytes(double bytes);

/// Throws unless the scale suits the wire format.
void require_sound(RowCodec const& codec);

/// Each table's entry in the plan, in the order of the tables.
/// @throws UsageError unless the plan has each of them once, and no other.
std::vector<TablePlan const*> match(Tables const& tables, EmbeddingPlan const& plan);

}  // namespace detail

/// Draws where each table lies, and each rank's load if the plan has them.
std::string to_string(EmbeddingPlan const& plan);

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/embedding/plan.ipp>
#endif
