#pragma once

#include <shardlib/checkpoint/model_files.hpp>
#include <shardlib/checkpoint/state.hpp>
#include <shardlib/checkpoint/tensor_files.hpp>

#include <filesystem>
#include <optional>

namespace shardlib {

/// By default, `merge` keeps every name and dtype.
struct MergeOptions {
  Rename rename{};  ///< Maps the stored name of a tensor or a value to the written one.
  /// What F32, BF16, F16 and F64 tensors are written in, but for the scales of FP8 weights and the
  /// library's own scores, counts and scales. By default each keeps its own.
  std::optional<DType> dtype{};
  ProgressCallback progress{};  ///< Called on the caller's thread, after each write.
  /// About the most memory that it takes beside the headers and the side files.
  std::size_t staging_bytes = std::size_t{16} << 20;
  /// Replace another model in the folder too, as in `ExportOptions`.
  bool replaces_other_model = false;
  /// The most bytes of tensors in one file, as in `ExportOptions`.
  std::uint64_t max_file_bytes = default_max_file_bytes;
  /// Write block-scaled FP8 as plain weights, with a config that says so. They are in `dtype`, or
  /// else the one that the config states, or else bfloat16.
  /// It is an error if a quantised tensor or its scales would remain.
  bool dequantize = false;
  /// Copy the values of PyTorch's files too. By default they are left out, as they may be secrets.
  bool keeps_pytorch_values = false;
};

/// Writes whole tensors as a plain Hugging Face folder, with what `read_model_files` finds beside
/// them. Values go in the first file's metadata. It needs no ranks.
/// @returns The names in their folder that were left out, and those of the values that were,
/// unless `rename` dropped them.
/// @throws FileError, which leaves `folder` as it was.
std::vector<std::string> merge(TensorFiles const& files, std::filesystem::path const& folder,
                               MergeOptions const& options = {});

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/merge.ipp>
#endif
