#pragma once

#include <shardlib/checkpoint/format/safetensors_format.hpp>

#include <string>
#include <vector>

namespace shardlib::detail {

/// A tensor that has no place in a file yet.
TensorInFile to_store(std::string name, Shape const& shape, DType dtype);

/// Where everything in a file goes, which is known before any value is.
struct SafetensorsLayout {
  /// The length and the padded header.
  std::string prefix;
  /// Sorted by name.
  std::vector<TensorInFile> tensors;
  std::uint64_t file_bytes = 0;
};

/// The length, then the JSON, padded so that the data start on a multiple of 8.
std::string framed(std::string json);

/// Places the widest dtypes first, which aligns every tensor with no gaps, and otherwise goes by
/// name. Of each tensor's `bytes`, only the size is read.
SafetensorsLayout lay_out(SafetensorsHeader header);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/format/safetensors_writer.ipp>
#endif
