#pragma once

#include <shardlib/checkpoint/format/safetensors_format.hpp>
#include <shardlib/checkpoint/format/stored_tensor.hpp>
#include <shardlib/core/box.hpp>

#include <span>
#include <string>
#include <vector>

// A safetensors file whose tensors are boxes of larger ones, by PyTorch's convention, and which
// carries checksums, by ours.

namespace shardlib::detail {

inline constexpr char const* checksum_prefix = "xxh3:";

/// Both numbers count from 0 here, and from 1 in the name.
std::string shard_file_name(Index rank, Index file, Index files);

/// Negative for any other name.
Index rank_of_shard_file(std::string_view name);

struct NamedBox {
  std::string name;
  DType dtype;
  Box box;
};

/// The checksums are zeros of the right length, so filling them in moves nothing.
SafetensorsHeader shard_header(std::span<NamedBox const> boxes);

Values notes_in(SafetensorsHeader const& header);

/// The header, with no tensors yet, of a file of whole tensors that keeps values as its metadata.
SafetensorsHeader plain_header(Values const& values);

/// One box of a tensor, in one file.
struct StoredPiece {
  TensorInFile stored;
  /// In the units of `StoredTensor::shape`.
  Box box;
  /// Empty in a file that is not ours.
  std::string checksums;
};

/// The pieces of a file, sorted by name. `file` is its quoted path, for errors.
std::vector<StoredPiece> pieces_in(std::string_view file, SafetensorsHeader header);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/format/shard_file.ipp>
#endif
