#pragma once

#include <shardlib/checkpoint/format/safetensors_format.hpp>
#include <shardlib/checkpoint/format/stored_tensor.hpp>
#include <shardlib/tensor/piece.hpp>

#include <span>
#include <string>
#include <vector>

// A safetensors file whose tensors are boxes of larger ones, by PyTorch's convention, and which
// carries checksums, by ours.

namespace shardlib::detail {

inline constexpr char const* checksum_prefix = "xxh3:";

/// Names one of a rank's files. `rank` and `file` count from 0 here, and from 1 in the name.
std::string shard_file_name(Index rank, Index file, Index files);

/// The rank in a shard file's name, or -1 for any other name.
Index rank_of_shard_file(std::string_view name);

/// A box of a tensor, in one file.
struct StoredPiece : HeaderEntry {
  /// Where it lies in the tensor, in the units of `StoredTensor::shape`.
  Box box;
  /// A checksum for each chunk. A file that is not ours has none.
  std::string checksums{};
  /// The file's number in its `FileSet`.
  std::size_t file = 0;
  /// The steps between neighbours in the file, in elements. They may be any that are not negative,
  /// and `bytes` then runs from the first element to the end of the last.
  Shape strides = row_major_strides(box.sizes);
};

/// Describes a piece that has no place in a file yet.
StoredPiece piece_to_store(std::string name, DType dtype, Box const& box);

/// The header of a file of these pieces. Its checksums are zeros of the right length, so that
/// filling them in moves nothing.
SafetensorsHeader shard_header(std::span<StoredPiece const> pieces);

/// The metadata, without the keys that describe the file itself.
Values notes_in(SafetensorsHeader const& header);

/// The header, with no tensors yet, of a file of whole tensors that keeps values as its metadata.
SafetensorsHeader plain_header(Values const& values);

/// The pieces of a file, sorted by name. `file` is its quoted path, for errors.
std::vector<StoredPiece> pieces_in(std::string_view file, SafetensorsHeader header);

/// Whether safetensors metadata has its own use for the name.
bool is_reserved_key(std::string_view key);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/format/shard_file.ipp>
#endif
