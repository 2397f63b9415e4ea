#pragma once

#include <shardlib/embedding/open/row_moves.hpp>
#include <shardlib/tensor/row_store.hpp>
#include <shardlib/tensor/scratch.hpp>

#include <cstring>
#include <numeric>

namespace shardlib::detail {

/// Copies some rows of an array to where they lie end to end, or back. A thread takes a piece.
struct PackRows {
  std::uint8_t* array;
  std::uint8_t* packed;
  Index const* rows;
  Index pieces_in_row;
  Index piece_bytes;
  bool unpacks;

  SHARDLIB_HOST_DEVICE void operator()(Index i) const {
    std::uint8_t* const own =
        array + (rows[i / pieces_in_row] * pieces_in_row + i % pieces_in_row) * piece_bytes;
    std::uint8_t* const other = packed + i * piece_bytes;
    memcpy(unpacks ? own : other, unpacks ? other : own, static_cast<std::size_t>(piece_bytes));
  }
};

/// Carries out `RowMoves` on the side stream, with room for the rows of one round.
template <class Place>
class RowMover {
 public:
  explicit RowMover(Group<Place> const& group) : group_{group}, side_{group.side_stream()} {}

  /// Collective, and the host waits. Every rank gives as many arrays, of the same widths.
  void run(RowMoves const& moves, std::span<RowArray const> arrays) {
    for (Index round = 0; round < moves.rounds; ++round) {
      choose(moves, moves.sent, round, sent_);
      choose(moves, moves.received, round, received_);
      for (RowArray const& array : arrays) {
        auto const row_bytes = static_cast<Index>(bytes_of(array.width, array.dtype));
        std::span const out = reserve(sent_, row_bytes);
        std::span const in = reserve(received_, row_bytes);
        pack(sent_, array, row_bytes, false);
        group_.all_to_all(out, sent_.bytes, in, received_.bytes, side_);
        pack(received_, array, row_bytes, true);
      }
      group_.synchronize(side_);
    }
  }

 private:
  /// What goes one way in a round.
  struct Leg {
    Mirror<Index, Place> rows;
    /// For each peer.
    /// @{
    std::vector<Index> counts;
    std::vector<Index> bytes;
    /// @}
    Scratch<std::uint8_t, Place> packed;
  };

  void choose(RowMoves const& moves, std::span<std::vector<Index> const> lists, Index round,
              Leg& leg) {
    leg.rows.host.clear();
    leg.counts.clear();
    for (std::vector<Index> const& list : lists) {
      Range const part = moves.part(list, round);
      leg.rows.host.insert(leg.rows.host.end(), list.begin() + part.begin, list.begin() + part.end);
      leg.counts.push_back(part.size());
    }
    leg.rows.upload(group_, side_);
  }

  std::span<std::uint8_t> reserve(Leg& leg, Index row_bytes) {
    leg.bytes = leg.counts;
    for (Index& count : leg.bytes) count *= row_bytes;
    Index const total = std::ssize(leg.rows.host) * row_bytes;
    return {leg.packed.reserve(group_, total, side_), static_cast<std::size_t>(total)};
  }

  void pack(Leg const& leg, RowArray const& array, Index row_bytes, bool unpacks) {
    Index const piece = Place::memory == Memory::device ? std::gcd(row_bytes, Index{4}) : row_bytes;
    shardlib::for_each(side_, std::ssize(leg.rows.host) * (row_bytes / piece),
                       PackRows{static_cast<std::uint8_t*>(array.data), leg.packed.data(),
                                leg.rows.data(), row_bytes / piece, piece, unpacks});
  }

  Group<Place> group_;
  StreamRef<Place> side_;
  Leg sent_;
  Leg received_;
};

}  // namespace shardlib::detail
