#pragma once

#include <shardlib/embedding/lookup.hpp>
#include <shardlib/embedding/planner.hpp>

#include <optional>

namespace shardlib {

/// Collective. Plans for a group: its ranks, hosts and placement, and unless the options say, the
/// least memory that any rank has free now. A dense model that is already allocated is then
/// counted.
template <class Place>
EmbeddingPlan plan_tables(Group<Place> const& world, Tables const& tables,
                          PlannerOptions options = {});

/// Every rank gives the same options.
struct MaybeShardOptions {
  /// If set, nothing is planned, but it must fit any `planner.memory_bytes`. On one rank only its
  /// codecs count.
  std::optional<EmbeddingPlan> plan{};
  PlannerOptions planner{};  ///< As for `plan_tables` on a group.
  TableOptions tables{};     ///< As for `ShardedTables`.
};

/// Collective. Plans if need be, and shards. On one rank the tables are whole, behind the same
/// interface, so a program that was planned for a cluster also runs alone.
template <class Place>
ShardedTables<Place> maybe_shard(Group<Place> const& world, Tables const& tables,
                                 MaybeShardOptions const& options = {});

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/embedding/maybe_shard.ipp>
#endif
