#pragma once

#include <shardlib/comm/any_group.hpp>
#include <shardlib/core/box_index.hpp>
#include <shardlib/tensor/piece.hpp>

#include <algorithm>
#include <deque>
#include <span>
#include <vector>

namespace shardlib::detail {

/// Moves a tensor from one set of pieces to another: the one path of gather, scatter, fetch and
/// reshard. Only intersections travel, in rounds of all-to-all through two bounded buffers.
class Redistributor {
 public:
  /// Collective, with the same budget on every rank.
  Redistributor(AnyGroup const& group, std::size_t staging_bytes);

  /// Collective. Fills `to` from the `from` of all ranks, and waits for it. The pieces are in any
  /// memory that the group can reach. Those of `to` may repeat, and need not cover the tensor.
  /// @throws ShapeError if the primary pieces lack an element that a rank asks for.
  void run(std::string_view name, DType dtype, std::span<Piece const> from,
           std::span<Piece const> to);

 private:
  static constexpr std::string_view what = "the moving of a tensor";

  /// A box that travels, and the piece on this rank that it leaves or enters.
  struct Transfer {
    Box box;
    Piece piece;
    Index done = 0;
  };

  /// The transfers to and from each peer. Both ends list a pair's in the same order.
  struct Routes {
    std::vector<std::deque<Transfer>> sends;
    std::vector<std::deque<Transfer>> receives;
  };

  /// The bytes that a round moves to or from one peer. The transport's chunk caps them, which
  /// keeps a round in cache.
  static std::size_t window_for(AnyGroup const& group, std::size_t staging_bytes);
  void copy(Piece const& to, Piece const& from, DType dtype) const;

  /// Fills a piece from one that this rank holds, even a replica, and says whether it could.
  [[nodiscard]] bool copy_if_held(Piece const& piece, std::span<Piece const> from,
                                  BoxIndex const& held, DType dtype) const;
  [[nodiscard]] Routes plan(std::string_view name, std::span<Piece const> offered,
                            std::span<Piece const> wanted) const;
  void exchange(Routes& routes, DType dtype);

  /// Collective. Grows both buffers to this many bytes for each peer.
  void reserve(std::size_t peer_bytes);

  [[nodiscard]] Index elements_in_window(DType dtype) const {
    return static_cast<Index>(peer_bytes_ / size_of(dtype));
  }

  void round(Routes& routes, DType dtype) const;

  /// Lays the queue's next window out at `staging`, calls `visit(staged piece, this rank's piece)`
  /// for each of its boxes, and returns its bytes.
  template <class Visit>
  std::size_t take(std::deque<Transfer>& queue, void* staging, DType dtype, Visit visit) const {
    Index const window = elements_in_window(dtype);
    Index used = 0;
    while (!queue.empty() && used < window) {
      Transfer& next = queue.front();
      Range const part{next.done, std::min(next.box.numel(), next.done + window - used)};
      Piece const start{next.box, advance(staging, used, dtype)};
      for (Piece const& staged : pieces_of_part(start, part, dtype)) visit(staged, next.piece);
      used += part.size();
      next.done = part.end;
      if (next.done == next.box.numel()) queue.pop_front();
    }
    return bytes_of(used, dtype);
  }

  AnyGroup group_;
  std::size_t window_bytes_;
  std::size_t peer_bytes_ = 0;
  Allocation outgoing_;
  Allocation incoming_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/tensor/redistribute.ipp>
#endif
