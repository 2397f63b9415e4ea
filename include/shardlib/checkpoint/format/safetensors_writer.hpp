#pragma once

#include <shardlib/checkpoint/format/safetensors_format.hpp>

#include <string>
#include <vector>

namespace shardlib::detail {

/// The entry of a tensor that has no place in a file yet.
HeaderEntry to_store(std::string name, Shape const& shape, DType dtype);

/// Where everything in a file goes, which is known before any value is.
struct SafetensorsLayout {
  /// The length and the padded header.
  std::string prefix;
  /// The entries, sorted by name.
  std::vector<HeaderEntry> tensors;
  std::uint64_t file_bytes = 0;
};

/// Places the widest dtypes first, which aligns every tensor with no gaps, and otherwise goes by
/// name. Of each tensor's `bytes`, only the size is read.
SafetensorsLayout lay_out(SafetensorsHeader header);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/format/safetensors_writer.ipp>
#endif
