#pragma once

#include <shardlib/checkpoint/disk/file_set.hpp>

#include <memory>
#include <vector>

namespace shardlib::detail {

/// Reads a stored piece by whole chunks, checking each that has a checksum before it returns. Short
/// runs come from the last chunk, so a column costs no system call a row.
class PieceReader {
 public:
  PieceReader(std::shared_ptr<File const> file, StoredPiece const& piece, DType dtype)
      : file_{std::move(file)}, piece_{&piece}, dtype_{dtype} {}

  /// Reads row-major elements of the piece into host memory, as `wanted`.
  /// @pre The stored dtype converts to it.
  void read(Range range, DType wanted, void* values);

 private:
  void const* cached(Index number, Range elements);
  void read_chunk(Index number, Range elements, void* out) const;

  std::shared_ptr<File const> file_;
  StoredPiece const* piece_;
  DType dtype_;
  std::vector<std::byte> cache_;
  Index cached_number_ = -1;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/disk/piece_reader.ipp>
#endif
