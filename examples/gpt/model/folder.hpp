#pragma once

#include <filesystem>
#include <optional>
#include <string>

// The conventions of a transformers model folder.

namespace gpt {

inline constexpr char const* config_file = "config.json";

/// What the names of a run's own values start with, in a checkpoint.
inline constexpr char const* run_prefix = "run.";

/// Of every value in the folder's weights.
std::string checksum_of_weights(std::filesystem::path const& folder);

/// The model's name for a stored tensor, or nothing for the masks that old versions saved and
/// for a run's state.
std::optional<std::string> name_in_model(std::string const& stored);

}  // namespace gpt
