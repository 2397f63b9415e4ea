#pragma once

#include <shardlib/checkpoint/steps/loader.hpp>

#include <algorithm>
#include <cstring>
#include <iterator>

namespace shardlib::detail {

SHARDLIB_BODY void Loader::check(LoadPlan::Match const& match, bool verifies) {
  StoredTensor const& first = *match.stored.front();
  std::vector<Piece> pieces = match.held->pieces;
  for (TensorIndex::Overlap const& overlap : index_->locate(first, pieces)) {
    auto const file = index_->files().open(overlap.stored->file);
    HeaderEntry const& stored = *overlap.stored;
    if (std::cmp_less(file->size(), stored.bytes.end)) refuse_cut_file(*file, stored);
  }
  if (verifies && index_->manifest().ranks > 0) {
    for_each_batch(pieces, first.dtype,
                   [&](auto batch) { stage(first, batch, first.dtype, staged_); });
  }
  // Each rank compares what it is primary for, so together they compare all.
  std::erase_if(pieces, [](Piece const& piece) { return !piece.primary; });
  for (StoredTensor const* const other : std::span{match.stored}.subspan(1))
    compare(match, *other, pieces);
}

SHARDLIB_BODY void Loader::fill(AnyGroup const& group, LoadPlan::Match const& match) {
  DType const dtype = match.held->dtype;
  std::vector<Piece> const& pieces = match.held->pieces;
  if (std::ranges::count(pieces, Memory::device, &Piece::memory) == 0) {
    return FileReader{*index_}.read(*match.stored.front(), pieces);
  }
  for_each_batch(pieces, dtype, [&](std::span<Piece const> batch) {
    std::vector<Piece> const staged = stage(*match.stored.front(), batch, dtype, staged_);
    for (std::size_t i = 0; i < batch.size(); ++i) {
      group.copy(batch[i].data, staged[i].data, bytes_of(batch[i].box.numel(), dtype));
    }
  });
}

SHARDLIB_BODY void Loader::for_each_batch(std::span<Piece const> pieces, DType dtype,
                                          Callback<void(std::span<Piece const>)> visit) const {
  auto const room =
      std::max<Index>(static_cast<Index>(options_->staging_bytes / 4 / size_of(dtype)), 1);
  std::vector<Piece> batch;
  Index used = 0;
  for (Piece const& piece : pieces) {
    for (Range part; part.end < piece.box.numel();) {
      part = {part.end, std::min(piece.box.numel(), part.end + room - used)};
      Piece const start{piece.box, advance(piece.data, part.begin, dtype), dtype};
      std::ranges::copy(pieces_of_part(start, part), std::back_inserter(batch));
      used = (used + part.size()) % room;
      if (used == 0) visit(std::exchange(batch, {}));
    }
  }
  if (!batch.empty()) visit(batch);
}

SHARDLIB_BODY std::vector<Piece> Loader::stage(StoredTensor const& tensor,
                                               std::span<Piece const> batch, DType dtype,
                                               std::vector<std::byte>& buffer) const {
  std::size_t bytes = 0;
  for (Piece const& piece : batch) bytes += bytes_of(piece.box.numel(), dtype);
  buffer.resize(bytes);
  std::vector<Piece> staged;
  void* next = buffer.data();
  for (Piece const& piece : batch) {
    staged.push_back(
        {piece.box, std::exchange(next, advance(next, piece.box.numel(), dtype)), dtype});
  }
  FileReader{*index_}.read(tensor, staged);
  return staged;
}

SHARDLIB_BODY void Loader::compare(LoadPlan::Match const& match, StoredTensor const& other,
                                   std::span<Piece const> pieces) {
  StoredTensor const& first = *match.stored.front();
  DType const dtype = first.dtype == other.dtype ? first.dtype : DType::float64;
  for_each_batch(pieces, dtype, [&](std::span<Piece const> batch) {
    stage(first, batch, dtype, staged_);
    stage(other, batch, dtype, compared_);
    if (std::memcmp(staged_.data(), compared_.data(), staged_.size()) == 0) return;
    Index at = (std::ranges::mismatch(staged_, compared_).in1 - staged_.begin()) /
               static_cast<Index>(size_of(dtype));
    for (; at >= batch.front().box.numel(); batch = batch.subspan(1))
      at -= batch.front().box.numel();
    throw FileError(quote(first.name), " and ", quote(other.name), " in ",
                    quote_path(index_->path()), " differ at element ",
                    batch.front().box.global_index(first.shape, at),
                    ", but both load into the one tensor ", quote(match.held->name()),
                    ". Untie them, or drop one with `rename`.");
  });
}

}  // namespace shardlib::detail
