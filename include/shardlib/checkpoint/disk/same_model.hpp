#pragma once

#include <shardlib/checkpoint/format/weight_plan.hpp>
#include <shardlib/checkpoint/options.hpp>
#include <shardlib/storage/file.hpp>

namespace shardlib::detail {

/// Looks for a sign that a folder holds something other than an earlier export of the model with
/// these weights and files. It returns words to follow the folder's name. Without `has_all_files`,
/// the caller exports weights alone, and the folder's other files are taken to be theirs.
std::optional<std::string> find_other_model(Path const& folder, WeightPlan const& weights,
                                            SideFiles const& files, bool has_all_files);

/// Whether the file holds weights under a name that no export uses.
bool is_other_weights(std::string_view name);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/disk/same_model.ipp>
#endif
