#pragma once

#include <shardlib/embedding/cost_model.hpp>

namespace shardlib {
namespace detail {

/// The least multiple of 4 that divides the width and is at least `min_partition`, or the width.
Index column_block_width(Index width, Index min_partition);

}  // namespace detail

/// The plan that fits and whose busiest rank has the least to do, of those that are tried. It does
/// not communicate, and equal arguments give equal plans.
/// @throws OutOfMemoryError with the shortfall, or with the constraint that is to blame.
EmbeddingPlan plan_tables(Tables const& tables, PlannerOptions const& options = {});

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/embedding/planner.ipp>
#endif
