#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

// The conventions of a transformers model folder.

namespace gpt {

inline constexpr char const* config_file = "config.json";

/// What the names of a run's own values start with, in a checkpoint.
inline constexpr char const* run_prefix = "run.";

/// Small files by name, with their contents.
using SideFiles = std::map<std::string, std::string>;

/// The tokenizer's files and the generation settings, where the folder has them.
SideFiles read_side_files(std::filesystem::path const& folder);

/// The model's name for a stored tensor, or nothing for the masks that old versions saved and
/// for a run's state.
std::optional<std::string> name_in_model(std::string const& stored);

}  // namespace gpt
