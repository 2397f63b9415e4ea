#pragma once

#include <shardlib/checkpoint/disk/crc_check.hpp>
#include <shardlib/checkpoint/disk/torch_reader.hpp>
#include <shardlib/checkpoint/format/checksum.hpp>

#include <algorithm>

namespace shardlib::detail {

SHARDLIB_BODY void CrcCheck::check(StoredTensor const& tensor) {
  if (!index_->is_from_pytorch()) return;
  Piece const whole{Box::whole(tensor.shape), nullptr, tensor.dtype};
  for (TensorIndex::Overlap const& overlap : index_->locate(tensor, {&whole, 1}))
    check(*overlap.stored);
}

SHARDLIB_BODY void CrcCheck::check_where_cheap(StoredTensor const& tensor,
                                               std::span<Piece const> wanted) {
  if (!index_->is_from_pytorch()) return;
  for (auto const& [stored, targets] : index_->locate(tensor, wanted)) {
    std::size_t affordable = checksum_chunk_bytes;
    for (std::size_t const i : targets)
      affordable += bytes_of(intersection(stored->box, wanted[i].box).numel(), tensor.dtype);
    ZipEntry const storage = index_->files().storage_of(*stored);
    if (std::cmp_less_equal(storage.bytes.size(), affordable)) check(*stored);
  }
}

SHARDLIB_BODY void CrcCheck::check(StoredPiece const& piece) {
  ZipEntry const storage = index_->files().storage_of(piece);
  if (storage.crc == 0 || !checked_.emplace(piece.file, storage.bytes.begin).second) return;
  auto const file = index_->files().open(piece.file);
  TorchReader const& reader = torch_reader_for(file->path());
  buffer_.resize(checksum_chunk_bytes);
  std::uint32_t crc = 0;
  for (Index at = storage.bytes.begin; at < storage.bytes.end; at += std::ssize(buffer_)) {
    auto const count = std::min(buffer_.size(), static_cast<std::size_t>(storage.bytes.end - at));
    if (!file->try_read(static_cast<std::uint64_t>(at), buffer_.data(), count))
      refuse_cut_file(*file, piece);
    crc = reader.extend_crc(crc, buffer_.data(), count);
  }
  if (crc == storage.crc) return;
  throw FileError(quote(piece.name), " in ", quote_path(file->path()),
                  " is damaged: the CRC of bytes ", storage.bytes.begin, " to ", storage.bytes.end,
                  " does not match. Download or copy the file again.");
}

}  // namespace shardlib::detail
