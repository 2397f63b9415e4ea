#pragma once

#include <filesystem>
#include <string>

// The conventions of a transformers model folder.

namespace lm {

inline constexpr char const* config_file = "config.json";

/// What the names of a run's own values start with, in a checkpoint.
inline constexpr char const* run_prefix = "run.";

/// Of every value in the folder's weights.
std::string checksum_of_weights(std::filesystem::path const& folder);

/// Whether a checkpoint has this name for something other than a weight.
bool is_run_state(std::string const& stored);

}  // namespace lm
