#pragma once

#include <shardlib/embedding/plan.hpp>

#include <filesystem>
#include <string>

// Plans as JSON, which people may write by hand. See docs/embeddings.md.

namespace shardlib {

/// Without the loads.
std::string to_json(EmbeddingPlan const& plan);

/// It replaces the file whole, or not at all. Call it on one rank.
/// @throws FileError if it cannot be written, or if `load_plan` would refuse it.
void save_plan(std::filesystem::path const& path, EmbeddingPlan const& plan);

/// Whether it suits some tables is checked when they are sharded.
/// @throws FileError that says what is wrong, and where.
EmbeddingPlan load_plan(std::filesystem::path const& path);

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/embedding/plan_file.ipp>
#endif
