#pragma once

#include <shardlib/checkpoint/disk/file.hpp>

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Which files of a Hugging Face model folder hold the weights.

namespace shardlib::detail {

inline constexpr std::string_view weights_name = "model.safetensors";
inline constexpr std::string_view index_name = "model.safetensors.index.json";
inline constexpr std::string_view safetensors_suffix = ".safetensors";

/// The names that each file supplies. Files are relative to the index's folder.
using WeightIndex = std::map<std::string, std::vector<std::string>>;

/// Judged by the text alone, because a link may well lead to a cache outside the folder.
bool stays_inside(std::string_view relative);

/// Whether it can only name an entry of a folder.
bool is_plain_name(std::string const& name);

/// `subject` names the file in errors.
std::string read_json_text(File const& file, std::string_view subject);
WeightIndex read_index(Path const& path);

/// model.safetensors.index.json, or else a lone index of another name.
std::optional<Path> find_index(Path const& folder);

/// The folder's safetensors files, leaving out hidden ones, and variants of another such as
/// model.fp16.safetensors.
std::vector<std::string> list_weight_files(Path const& folder);
std::string five_digits(Index number);

/// Files called model-00001-of-00003.safetensors say how many there should be.
void require_whole_series(Path const& folder, std::vector<std::string> const& names);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/format/model_folder.ipp>
#endif
