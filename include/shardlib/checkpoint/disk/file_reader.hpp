#pragma once

#include <shardlib/checkpoint/disk/scale_finder.hpp>
#include <shardlib/checkpoint/disk/tensor_index.hpp>
#include <shardlib/tensor/mover.hpp>

#include <span>

namespace shardlib::detail {

/// The executor that fills pieces from files. It checks every chunk that has a checksum.
class FileReader {
 public:
  explicit FileReader(TensorIndex const& index,
                      std::size_t /*staging_bytes*/ = default_staging_bytes)
      : index_{&index} {}

  /// Fills pieces of a tensor in host memory, converting to their dtype.
  void read(StoredTensor const& tensor, std::span<Piece const> wanted);

  /// Reads row-major elements of the whole tensor into host memory.
  void read(StoredTensor const& tensor, Range range, DType dtype, void* values);

 private:
  void require_readable_as(StoredTensor const& tensor, DType wanted) const;

  TensorIndex const* index_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/disk/file_reader.ipp>
#endif
