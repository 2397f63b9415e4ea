#pragma once

#include <shardlib/checkpoint/options.hpp>
#include <shardlib/core/dtype.hpp>

#include <filesystem>

namespace shardlib {

/// How many bytes of tensors an export or a merge puts in one file, unless it is told: 5 GB.
inline constexpr std::uint64_t default_max_file_bytes = 5'000'000'000;

/// What a model needs beside its weights.
struct ModelFiles {
  /// Its configs, its tokenizer, its chat template and its own code.
  SideFiles files;
  /// `modules.json`, and files in subfolders, by their paths.
  SideFiles nested_files;
  /// The folder's other entries, but for the weights and hidden ones.
  std::vector<std::string> left_out;
};

/// Whether a file of this name belongs to the model in its folder.
bool is_model_file(std::string_view name);

/// Reads a model's files from a Hugging Face folder, or from a checkpoint, which also gives all its
/// side files. It needs no ranks.
/// @throws FileError if one cannot be read, or they pass the limit of 256 MiB.
ModelFiles read_model_files(std::filesystem::path const& folder);

namespace detail {

inline constexpr char const* config_name = "config.json";

/// Whether a name matches any of some shell patterns, which spaces separate.
bool matches_any(std::string_view name, char const* patterns);

/// Whether the file says what the rows of an embedding stand for.
bool is_vocabulary(std::string_view name);

/// The paths within `folder` of what `read_model_files` reads.
std::vector<std::string> list_model_files(std::filesystem::path const& folder);

/// The floating dtype that config.json states for the whole model, if any.
std::optional<DType> dtype_in_config(SideFiles const& files);

/// Makes any dtype that config.json states `dtype`, or transformers would cast the weights back.
void state_dtype_in_config(SideFiles& files, DType dtype);

}  // namespace detail

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/model_files.ipp>
#endif
