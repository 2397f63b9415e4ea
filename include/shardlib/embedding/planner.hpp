#pragma once

#include <shardlib/comm/mesh_shape.hpp>
#include <shardlib/embedding/cost_model.hpp>

namespace shardlib {
namespace detail {

/// The least multiple of 4 that divides the width and is at least `min_partition`, or the width.
Index column_block_width(Index width, Index min_partition);

/// Plans for the grid that `MeshShape::by_host` gave, unless the options have `ranks_per_host`.
/// With no grid, each rank counts as a host.
EmbeddingPlan plan_on_hosts(Tables const& tables, PlannerOptions options,
                            std::optional<MeshShape> const& hosts);

}  // namespace detail

/// Tries many plans, and returns the one that fits and leaves its busiest rank the least to do. If
/// none fits with all tables in memory, the largest get a home behind it, and a cache.
/// It does not communicate, and equal arguments give equal plans.
/// @throws OutOfMemoryError with the shortfall, or with the constraint that is to blame.
EmbeddingPlan plan_tables(Tables const& tables, PlannerOptions const& options = {});

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/embedding/planner.ipp>
#endif
