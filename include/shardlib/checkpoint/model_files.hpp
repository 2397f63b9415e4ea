#pragma once

#include <shardlib/checkpoint/options.hpp>
#include <shardlib/core/dtype.hpp>

#include <filesystem>

namespace shardlib {

/// What a model needs beside its weights.
struct ModelFiles {
  /// Its configs, its tokenizer, its chat template and its own code.
  SideFiles files;
  /// `modules.json`, and files in subfolders, by their paths.
  SideFiles nested_files;
  /// The folder's other entries, but for weights and hidden ones.
  std::vector<std::string> left_out;
};

/// Whether a model's folder has a file of this name for transformers to read.
bool is_model_file(std::string_view name);

/// Reads them from a Hugging Face folder, or from a checkpoint, which also gives all its side
/// files. It needs no ranks.
/// @throws FileError if one cannot be read, or they pass the limit of 256 MiB.
ModelFiles read_model_files(std::filesystem::path const& folder);

namespace detail {

inline constexpr char const* config_name = "config.json";

/// The paths within `folder` of what `read_model_files` reads.
std::vector<std::string> list_model_files(std::filesystem::path const& folder);

/// Makes any dtype that config.json states `dtype`, or transformers would cast the weights back.
void state_dtype_in_config(SideFiles& files, DType dtype);

}  // namespace detail

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/model_files.ipp>
#endif
