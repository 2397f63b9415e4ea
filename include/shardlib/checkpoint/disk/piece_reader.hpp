#pragma once

#include <shardlib/checkpoint/format/shard_file.hpp>

#include <cstring>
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
  void read(Range range, DType wanted, void* values) {
    auto const length = static_cast<Index>(checksum_chunk_bytes / size_of(dtype_));
    for (Index at = range.begin; at < range.end;) {
      Index const number = at / length;
      Range const whole = chunk(piece_->box.numel(), length, number);
      Range const needed = clamp(range, whole);
      void* const out = advance(values, at - range.begin, wanted);
      if (needed == whole && wanted == dtype_) {
        read_chunk(number, whole, out);
      } else {
        void const* const in = advance(cached(number, whole), at - whole.begin, dtype_);
        wanted == dtype_ ? void(std::memcpy(out, in, bytes_of(needed.size(), dtype_)))
                         : cast(in, dtype_, out, wanted, needed.size());
      }
      at = needed.end;
    }
  }

 private:
  void const* cached(Index number, Range elements) {
    if (number != cached_number_) {
      cache_.resize(bytes_of(elements.size(), dtype_));
      cached_number_ = -1;
      read_chunk(number, elements, cache_.data());
      cached_number_ = number;
    }
    return cache_.data();
  }

  void read_chunk(Index number, Range elements, void* out) const {
    std::uint64_t const offset = offset_of(piece_->stored, elements.begin, dtype_);
    std::size_t const bytes = bytes_of(elements.size(), dtype_);
    if (!file_->try_read(offset, out, bytes)) refuse_cut_file(*file_, piece_->stored);
    std::string_view const sums = piece_->checksums;
    if (sums.empty() || sums.substr(static_cast<std::size_t>(number) * checksum_digits,
                                    checksum_digits) == checksum_of(out, bytes)) {
      return;
    }
    throw FileError(describe(piece_->stored, *file_), " is damaged: the checksum of bytes ", offset,
                    " to ", offset + bytes, " does not match. Restore the file, or use an earlier ",
                    "checkpoint.");
  }

  std::shared_ptr<File const> file_;
  StoredPiece const* piece_;
  DType dtype_;
  std::vector<std::byte> cache_;
  Index cached_number_ = -1;
};

}  // namespace shardlib::detail
