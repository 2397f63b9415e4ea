#pragma once

#include <shardlib/checkpoint/disk/tensor_index.hpp>

#include <set>
#include <span>
#include <utility>
#include <vector>

namespace shardlib::detail {

/// Checks the CRCs of PyTorch's files, and does nothing for others. One CRC covers a whole storage,
/// so it cannot be checked while a part is read. Each storage is checked at most once.
class CrcCheck {
 public:
  explicit CrcCheck(TensorIndex const& index) : index_{&index} {}

  /// Checks the storage of a piece that `locate` or a file's header has given.
  void check(StoredPiece const& piece);

  /// Checks every storage that holds some of the tensor.
  void check(StoredTensor const& tensor);

  /// Checks those that a reader of `wanted` reads anyway, but for one chunk's worth of bytes.
  void check_where_cheap(StoredTensor const& tensor, std::span<Piece const> wanted);

 private:
  TensorIndex const* index_;
  std::set<std::pair<std::size_t, Index>> checked_;
  std::vector<std::byte> buffer_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/disk/crc_check.ipp>
#endif
