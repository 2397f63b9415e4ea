#pragma once

#include <shardlib/embedding/lookup.hpp>
#include <shardlib/embedding/planner.hpp>

#include <filesystem>
#include <optional>

namespace shardlib {

/// Collective. Plans for a group's ranks, hosts and placement. Unless the options give the memory,
/// it is the least that any rank has free now, which leaves out a dense model that already exists.
/// The same goes for the host's memory behind a GPU. CPU ranks get files only if there is a
/// `folder` for them, or `disk_bytes` is set, and only within the folder's free space.
template <Placement Place>
EmbeddingPlan plan_tables(Group<Place> const& world, Tables const& tables,
                          PlannerOptions options = {}, std::filesystem::path const& folder = {});

/// Every rank gives the same options.
struct MaybeShardOptions {
  /// A ready plan, to use in place of the planner's. It must fit whatever memory or disk
  /// `planner` sets. On one rank, of a plan for more, only the codecs and the caches count.
  std::optional<EmbeddingPlan> plan{};
  PlannerOptions planner{};  ///< As for `plan_tables` on a group.
  TableOptions tables{};     ///< As for `ShardedTables`.
};

/// Collective. Plans if need be, and shards. On one rank the tables are whole, behind the same
/// interface, so a program that was planned for a cluster also runs alone.
/// train/maybe_shard.hpp has the form for tables that train beside dense tensors.
// A constraint would not do: given that other form's `<Precision>`, clang makes `Group` first.
template <class Place>
std::enable_if_t<Placement<Place>, ShardedTables<Place>> maybe_shard(
    Group<Place> const& world, Tables const& tables, MaybeShardOptions const& options = {});

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/embedding/maybe_shard.ipp>
#endif
