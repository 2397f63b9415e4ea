#pragma once

#include <shardlib/embedding/plan.hpp>

#include <filesystem>
#include <string>

// Plans as JSON, which people may write by hand. See docs/table_plans.md.

namespace shardlib {

/// The text that `save_plan` writes. It leaves out the plan's `loads`.
/// @throws UsageError if the name of a table is not UTF-8.
std::string to_json(EmbeddingPlan const& plan);

/// Writes a plan, and replaces the file whole or not at all. Call it on one rank.
/// @throws FileError if it cannot be written, or if `load_plan` would refuse it.
void save_plan(std::filesystem::path const& path, EmbeddingPlan const& plan);

/// Reads a plan. Whether it suits some tables is checked later, when they are sharded.
/// @throws FileError that says what is wrong, and where.
EmbeddingPlan load_plan(std::filesystem::path const& path);

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/embedding/plan_file.ipp>
#endif
