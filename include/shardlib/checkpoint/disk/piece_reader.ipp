#pragma once

#include <shardlib/checkpoint/disk/piece_reader.hpp>
#include <shardlib/checkpoint/format/checksum.hpp>
#include <shardlib/tensor/cast.hpp>

#include <cstring>

namespace shardlib::detail {

SHARDLIB_BODY void PieceReader::read(Range range, DType wanted, void* values) {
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
      if (wanted == dtype_) {
        std::memcpy(out, in, bytes_of(needed.size(), dtype_));
      } else {
        cast(in, dtype_, out, wanted, needed.size());
      }
    }
    at = needed.end;
  }
}

SHARDLIB_BODY void const* PieceReader::cached(Index number, Range elements) {
  if (number != cached_number_) {
    cache_.resize(bytes_of(elements.size(), dtype_));
    cached_number_ = -1;
    read_chunk(number, elements, cache_.data());
    cached_number_ = number;
  }
  return cache_.data();
}

SHARDLIB_BODY void PieceReader::read_chunk(Index number, Range elements, void* out) const {
  std::uint64_t const offset = offset_of(*piece_, elements.begin, dtype_);
  std::size_t const bytes = bytes_of(elements.size(), dtype_);
  if (!file_->try_read(offset, out, bytes)) refuse_cut_file(*file_, *piece_);
  std::string_view const sums = piece_->checksums;
  if (sums.empty() || sums.substr(static_cast<std::size_t>(number) * checksum_digits,
                                  checksum_digits) == checksum_of(out, bytes)) {
    return;
  }
  throw FileError(quote(piece_->name), " in ", quote_path(file_->path()),
                  " is damaged: the checksum of bytes ", offset, " to ", offset + bytes,
                  " does not match. Restore the file, or use an earlier ", "checkpoint.");
}

}  // namespace shardlib::detail
