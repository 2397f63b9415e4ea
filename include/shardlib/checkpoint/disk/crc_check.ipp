#pragma once

#include <shardlib/checkpoint/disk/crc_check.hpp>
#include <shardlib/checkpoint/disk/torch_reader.hpp>
#include <shardlib/checkpoint/format/checksum.hpp>
#include <shardlib/core/hash.hpp>

#include <algorithm>

namespace shardlib::detail {

SHARDLIB_BODY std::size_t CrcTally::slot_of(std::string_view tensor) {
  return hash_text(tensor) % std::tuple_size_v<decltype(sums_)>;
}

SHARDLIB_BODY void CrcTally::add(CrcTally const& other) {
  for (std::size_t slot = 0; slot < sums_.size(); ++slot) sums_[slot] ^= other.sums_[slot];
  doubts_ |= other.doubts_;
}

SHARDLIB_BODY void CrcCheck::check(StoredPiece const& piece) {
  ZipEntry const storage = index_->files().storage_of(piece);
  if (storage.crc == 0 || !checked_.emplace(piece.file, storage.bytes.begin).second ||
      crc_of(piece, storage.bytes) == storage.crc)
    return;
  throw FileError(quote(piece.name), " in ", quote_path(index_->files().path(piece.file)),
                  " is damaged: the CRC of bytes ", storage.bytes.begin, " to ", storage.bytes.end,
                  " does not match. Download or copy the file again.");
}

SHARDLIB_BODY void CrcCheck::check(StoredTensor const& tensor, std::span<Piece const> wanted) {
  if (!index_->is_from_pytorch()) return;
  for (TensorIndex::Overlap const& overlap : index_->locate(tensor, wanted)) check(*overlap.stored);
}

SHARDLIB_BODY void CrcCheck::check(StoredTensor const& tensor) {
  Piece const whole{Box::whole(tensor.shape), nullptr, tensor.dtype};
  check(tensor, {&whole, 1});
}

SHARDLIB_BODY void CrcCheck::check_share(StoredTensor const& tensor, std::span<Piece const> wanted,
                                         CrcTally& tally) {
  if (!index_->is_from_pytorch()) return;
  for (auto const& [stored, targets] : index_->locate(tensor, wanted)) {
    ZipEntry const storage = index_->files().storage_of(*stored);
    std::size_t needed = 0;
    for (std::size_t const i : targets)
      needed += bytes_of(intersection(stored->box, wanted[i].box).numel(), tensor.dtype);
    if (storage.crc == 0 ||
        std::cmp_less_equal(storage.bytes.size(), std::max(needed, checksum_chunk_bytes))) {
      check(*stored);
      continue;
    }
    for (std::size_t const i : targets) {
      if (wanted[i].primary)
        enter_run(*stored, tensor.dtype, intersection(stored->box, wanted[i].box), tally);
    }
  }
}

SHARDLIB_BODY void CrcCheck::enter_run(StoredPiece const& piece, DType dtype, Box const& box,
                                       CrcTally& tally) {
  ZipEntry const storage = index_->files().storage_of(piece);
  if (piece.bytes != storage.bytes ||
      !Piece{box, nullptr, dtype, Memory::host, true, piece.strides}.is_contiguous())
    return tally.doubt(piece.name);
  Shape const corner = relative_to(box, piece.box).offsets;
  Index first = 0;
  for (int dim = 0; dim < corner.ndim(); ++dim) first += corner[dim] * piece.strides[dim];
  auto const begin = static_cast<Index>(offset_of(piece, first, dtype));
  Range const run{begin, begin + static_cast<Index>(bytes_of(box.numel(), dtype))};

  // The same damage in two storages, or in one that has two names, would cancel. So each piece's
  // CRCs are moved on by an amount of its own.
  auto const own = static_cast<Index>(hash_text(concat(piece.name, piece.box)) >> 34);
  TorchReader const& reader = torch_reader_for(index_->path());
  tally.add(piece.name, reader.shift_crc(crc_of(piece, run), storage.bytes.end - run.end + own));
  if (first == 0) tally.add(piece.name, reader.shift_crc(storage.crc, own));
}

SHARDLIB_BODY std::uint32_t CrcCheck::crc_of(StoredPiece const& piece, Range bytes) {
  auto const file = index_->files().open(piece.file);
  TorchReader const& reader = torch_reader_for(file->path());
  buffer_.resize(checksum_chunk_bytes);
  std::uint32_t crc = 0;
  for (Index at = bytes.begin; at < bytes.end; at += std::ssize(buffer_)) {
    auto const count = std::min(buffer_.size(), static_cast<std::size_t>(bytes.end - at));
    if (!file->try_read(static_cast<std::uint64_t>(at), buffer_.data(), count))
      refuse_cut_file(*file, piece);
    crc = reader.extend_crc(crc, buffer_.data(), count);
  }
  return crc;
}

}  // namespace shardlib::detail
