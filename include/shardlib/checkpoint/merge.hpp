#pragma once

#include <shardlib/checkpoint/state.hpp>
#include <shardlib/checkpoint/tensor_files.hpp>

#include <filesystem>
#include <optional>

namespace shardlib {

/// By default, `merge` keeps every name and dtype.
struct MergeOptions {
  Rename rename{};  ///< From the stored name to the written one. It applies to tensors alone.
  /// What F32, BF16, F16 and F64 tensors are written in. By default each keeps its own.
  std::optional<DType> dtype{};
  ProgressCallback progress{};  ///< Called on the caller's thread, after each write.
  /// About the most memory that it takes beside the headers and the side files.
  std::size_t staging_bytes = std::size_t{16} << 20;
};

/// Writes whole tensors as a plain Hugging Face folder, with the config and the tokenizer's files
/// if there are any. Values go in the file's metadata. It needs no ranks.
/// @throws FileError, which leaves `folder` as it was.
void merge(TensorFiles const& files, std::filesystem::path const& folder,
           MergeOptions const& options = {});

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/merge.ipp>
#endif
