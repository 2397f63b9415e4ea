#pragma once

#include <shardlib/checkpoint/steps/loader.hpp>

#include <algorithm>
#include <cstring>
#include <iterator>
#include <utility>

namespace shardlib::detail {

/// Cuts and groups the boxes of the primary pieces, so that a batch has at most `room` elements.
inline void for_each_primary_batch(std::span<Piece const> pieces, Index room,
                                   Callback<void(std::span<Box const>)> visit) {
  std::vector<Box> batch;
  Index used = 0;
  for (Piece const& piece : pieces) {
    for (Range part; piece.primary && part.end < piece.box.numel();) {
      part = {part.end, std::min(piece.box.numel(), part.end + room - used)};
      std::ranges::copy(boxes_of_part(piece.box, part), std::back_inserter(batch));
      used = (used + part.size()) % room;
      if (used == 0) visit(std::exchange(batch, {}));
    }
  }
  if (!batch.empty()) visit(batch);
}

SHARDLIB_BODY void Loader::check(LoadPlan::Match const& match, bool verifies) {
  StoredTensor const& first = *match.stored.front();
  std::vector<Box> const boxes = boxes_in(match.held->pieces);
  for (StoredTensor const* const stored : match.stored) {
    reader_.check(*stored, boxes, match.held->dtype);
    reader_.crcs().check_share(*stored, match.held->pieces, tally_);
  }
  if (verifies) reader_.verify(first, boxes);
  for (StoredTensor const* const other : std::span{match.stored}.subspan(1))
    compare(*match.held, first, *other);
}

SHARDLIB_BODY void Loader::settle_crcs(std::span<LoadPlan::Match const> matches) {
  if (!index_->is_from_pytorch()) return;
  constexpr std::string_view what = "the CRCs of PyTorch's files";
  HostChannel const host = group_->host();
  CrcTally all;
  for (CrcTally const& tally : host.all_gather(what, tally_)) all.add(tally);
  host.together(what, [&] {
    int turn = 0;
    for (LoadPlan::Match const& match : matches) {
      for (StoredTensor const* const stored : match.stored) {
        if (all.is_in_doubt(stored->name) && turn++ % host.size() == host.rank())
          reader_.crcs().check(*stored);
      }
    }
  });
}

SHARDLIB_BODY void Loader::fill(LoadPlan::Match const& match) {
  reader_.read(*match.stored.front(), match.held->pieces, [&](Piece const& to, Piece const& from) {
    if (to.memory == Memory::device) return copier_.copy(to, from, group_->stream());
    copy_on_host(to, from, Reuse::late);
  });
}

SHARDLIB_BODY void Loader::compare(ListedTensor const& held, StoredTensor const& first,
                                   StoredTensor const& other) {
  bool const compares_bits = first.dtype == other.dtype && !dequantizes(first, held.dtype);
  DType const dtype = compares_bits ? first.dtype : DType::float64;
  auto const room =
      std::max<Index>(static_cast<Index>(options_->staging_bytes / 4 / size_of(dtype)), 1);
  // Each rank compares what it is primary for, so together they compare all.
  for_each_primary_batch(held.pieces, room, [&](std::span<Box const> batch) {
    std::vector<std::byte> const ours = packed(first, batch, dtype);
    std::vector<std::byte> const theirs = packed(other, batch, dtype);
    if (std::memcmp(ours.data(), theirs.data(), ours.size()) == 0) return;
    Index at = (std::ranges::mismatch(ours, theirs).in1 - ours.begin()) /
               static_cast<Index>(size_of(dtype));
    for (; at >= batch.front().numel(); batch = batch.subspan(1)) at -= batch.front().numel();
    throw FileError(quote(first.name), " and ", quote(other.name), " in ",
                    quote_path(index_->path()), " differ at element ",
                    batch.front().global_index(first.shape, at),
                    ", but both load into the one tensor ", quote(held.name()),
                    ". Untie them, or drop one of the two names.");
  });
}

SHARDLIB_BODY std::vector<std::byte> Loader::packed(StoredTensor const& tensor,
                                                    std::span<Box const> boxes, DType dtype) {
  std::size_t bytes = 0;
  for (Box const& box : boxes) bytes += bytes_of(box.numel(), dtype);
  std::vector<std::byte> values(bytes);
  std::vector<Piece> pieces;
  void* next = values.data();
  for (Box const& box : boxes)
    pieces.push_back({box, std::exchange(next, advance(next, box.numel(), dtype)), dtype});
  reader_.read(tensor, pieces);
  return values;
}

}  // namespace shardlib::detail
