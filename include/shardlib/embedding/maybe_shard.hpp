#pragma once

#include <shardlib/embedding/lookup.hpp>
#include <shardlib/embedding/planner.hpp>

#include <algorithm>
#include <optional>
#include <vector>

namespace shardlib {
namespace detail {

inline void require_fit(Tables const& tables, EmbeddingPlan const& plan, PlannerOptions options) {
  options.ranks = plan.ranks;
  std::vector<RankLoad> const loads = estimate_loads(tables, plan, options);
  auto const fullest = std::ranges::max_element(loads, {}, &RankLoad::bytes);
  auto const needed = static_cast<double>(fullest->bytes());
  double const shortfall = needed - CostModel{options}.capacity();
  if (shortfall <= 0) return;
  throw OutOfMemoryError("the plan does not fit: rank ", fullest - loads.begin(), " needs ",
                         megabytes(needed), ", and is short by ", megabytes(shortfall),
                         ". Plan again.");
}

}  // namespace detail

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
