#pragma once

#include <shardlib/checkpoint/disk/tensor_index.hpp>

#include <array>
#include <set>
#include <span>
#include <utility>
#include <vector>

// Note [Shared CRCs]
// PyTorch writes one CRC for a whole storage, of which a rank may need only a part. But a CRC is
// linear: that of the whole is the exclusive or of its runs', each moved to the end of the storage.
// So each rank enters the runs that it is primary for into a tally, and the one with the first run
// also enters the stored CRC. If nothing is damaged, the ranks' tallies cancel.
//
// They also fail to cancel if some of a storage is loaded by no rank, and a rank that holds no
// plain run, as of a column shard, can only say so. A tensor that is left in doubt for any of these
// reasons is then read whole by one rank, which finds out. Tensors share a few slots of the tally,
// so what ranks exchange does not grow with the model.

namespace shardlib::detail {

/// What ranks add up to check the storages that they share out. See Note [Shared CRCs].
class CrcTally {
 public:
  void add(std::string_view tensor, std::uint32_t crc) { sums_[slot_of(tensor)] ^= crc; }
  void doubt(std::string_view tensor) { doubts_ |= std::uint64_t{1} << slot_of(tensor); }
  void add(CrcTally const& other);

  /// @pre Every rank's tally has been added.
  [[nodiscard]] bool is_in_doubt(std::string_view tensor) const {
    return sums_[slot_of(tensor)] != 0 || (doubts_ >> slot_of(tensor) & 1U) != 0;
  }

 private:
  static std::size_t slot_of(std::string_view tensor);

  std::array<std::uint32_t, 64> sums_{};
  std::uint64_t doubts_ = 0;
};

/// Checks the CRCs of PyTorch's files, and does nothing for others. It reads a storage whole at
/// most once.
class CrcCheck {
 public:
  explicit CrcCheck(TensorIndex const& index) : index_{&index} {}

  /// Checks the storage of a piece that `locate` or a file's header has given.
  void check(StoredPiece const& piece);

  /// Checks every storage that holds some of the wanted pieces, or of the tensor.
  /// @{
  void check(StoredTensor const& tensor, std::span<Piece const> wanted);
  void check(StoredTensor const& tensor);
  /// @}

  /// One rank's part in checking a tensor, of which it loads `wanted`. It checks the storages that
  /// it reads about whole, and enters its runs of the others into the tally.
  void check_share(StoredTensor const& tensor, std::span<Piece const> wanted, CrcTally& tally);

 private:
  void enter_run(StoredPiece const& piece, DType dtype, Box const& box, CrcTally& tally);
  [[nodiscard]] std::uint32_t crc_of(StoredPiece const& piece, Range bytes);

  TensorIndex const* index_;
  std::set<std::pair<std::size_t, Index>> checked_;
  std::vector<std::byte> buffer_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/disk/crc_check.ipp>
#endif
