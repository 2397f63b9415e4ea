#pragma once

#include <shardlib/core/config.hpp>

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

// The names of a model's weight files, and the index that lists them.

namespace shardlib::detail {

inline constexpr std::string_view weights_name = "model.safetensors";
inline constexpr std::string_view index_name = "model.safetensors.index.json";
inline constexpr std::string_view safetensors_suffix = ".safetensors";

/// The tensors that each file supplies, by the file's path within the index's folder.
using WeightIndex = std::map<std::string, std::vector<std::string>>;

/// Whether a relative path stays in its folder. Only the text counts, because a link may well lead
/// to a cache outside it.
bool stays_inside(std::string_view relative);

/// Whether `name` can only be an entry of a folder, and not a longer path.
bool is_plain_name(std::string const& name);

/// Pads with zeros, as the numbers in the names of weight files are.
std::string five_digits(Index number);

/// Names one of a model's weight files as transformers does. `file` counts from 0.
std::string weight_file_name(Index file, Index files);

/// The text of an index, spelt as transformers spells it.
std::string index_json(WeightIndex const& index, std::uint64_t total_bytes);

/// @throws FileError that starts with `subject`.
WeightIndex parse_index(std::string_view text, std::string const& subject);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/format/file_names.ipp>
#endif
