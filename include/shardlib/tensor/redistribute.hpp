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
  Redistributor(AnyGroup const& group, std::size_t staging_bytes)
      : group_{group}, window_bytes_{window_for(group, staging_bytes)} {
    group_.host().agree("the staging budget", concat(staging_bytes, " bytes"));
  }

  /// Collective. Fills `to` from the `from` of all ranks, and waits for it. The pieces are in any
  /// memory that the group can reach. Those of `to` may repeat, and need not cover the tensor.
  /// @throws ShapeError if the primary pieces lack an element that a rank asks for.
  void run(std::string_view name, DType dtype, std::span<Piece const> from,
           std::span<Piece const> to) {
    group_.synchronize();
    BoxIndex const held{boxes_in(from)};
    std::vector<Piece> wanted;
    for (Piece const& piece : to) {
      if (!copy_if_held(piece, from, held, dtype)) wanted.push_back(piece);
    }
    std::vector<Piece> offered{from.begin(), from.end()};
    std::erase_if(offered, [](Piece const& piece) { return !piece.primary; });

    Routes routes = plan(name, offered, wanted);
    auto const self = static_cast<std::size_t>(group_.rank());
    for (std::size_t i = 0; i < routes.sends[self].size(); ++i) {
      copy(routes.receives[self][i].piece, routes.sends[self][i].piece, dtype);
    }
    routes.sends[self].clear();
    routes.receives[self].clear();
    exchange(routes, dtype);
    group_.synchronize();
  }

 private:
  static constexpr std::string_view what = "the moving of a tensor";

  /// A box that travels, and the piece on this rank that it leaves or enters.
  struct Transfer {
    Box box;
    Piece piece;
    Index done = 0;
  };

  /// By peer. Both ends list a pair's transfers in the same order.
  struct Routes {
    std::vector<std::deque<Transfer>> sends;
    std::vector<std::deque<Transfer>> receives;
  };

  /// For each peer in each direction. The transport's own choice keeps a round in cache.
  static std::size_t window_for(AnyGroup const& group, std::size_t staging_bytes) {
    std::size_t const share = staging_bytes / 2 / static_cast<std::size_t>(group.size());
    return std::clamp<std::size_t>(share / 8 * 8, 8, state_of(group).transport().chunk_bytes());
  }

  void copy(Piece const& to, Piece const& from, DType dtype) const {
    if (to.data == from.data && to.box == from.box) return;
    copy_common(to, from, dtype, [&](RowCopy const& rows) { state_of(group_).copy_rows(rows); });
  }

  /// A replica spares its rank the exchange.
  [[nodiscard]] bool copy_if_held(Piece const& piece, std::span<Piece const> from,
                                  BoxIndex const& held, DType dtype) const {
    for (std::size_t const i : held.meeting(piece.box)) {
      if (intersection(piece.box, from[i].box) != piece.box) continue;
      copy(piece, from[i], dtype);
      return true;
    }
    return piece.box.numel() == 0;
  }

  [[nodiscard]] Routes plan(std::string_view name, std::span<Piece const> offered,
                            std::span<Piece const> wanted) const {
    HostChannel const host = group_.host();
    auto const all_offered = host.all_gather_lists(what, boxes_in(offered));
    auto const all_wanted = host.all_gather_lists(what, boxes_in(wanted));
    Routes routes;
    routes.sends.resize(all_wanted.size());
    routes.receives.resize(all_wanted.size());
    BoxIndex const own{boxes_in(offered)};
    std::vector<std::uint64_t> marks(wanted.size());
    for (std::size_t peer = 0; peer < all_wanted.size(); ++peer) {
      for (Box const& box : all_wanted[peer]) {
        for (std::size_t const i : own.meeting(box)) {
          routes.sends[peer].push_back({intersection(box, offered[i].box), offered[i]});
        }
      }
      BoxIndex const theirs{all_offered[peer]};
      for (std::size_t w = 0; w < wanted.size(); ++w) {
        for (std::size_t const i : theirs.meeting(wanted[w].box)) {
          Box const common = intersection(wanted[w].box, all_offered[peer][i]);
          routes.receives[peer].push_back({common, wanted[w]});
          marks[w] += tiling_mark(common);
        }
      }
    }
    host.together(what, [&] {
      for (std::size_t w = 0; w < wanted.size(); ++w) {
        if (marks[w] == tiling_mark(wanted[w].box)) continue;
        throw ShapeError("the ranks do not hold each element of the box ", wanted[w].box, " of ",
                         quote(name), " once. Use the group that holds all of the tensor.");
      }
    });
    return routes;
  }

  void exchange(Routes& routes, DType dtype) {
    Index longest = 0;
    for (auto const& transfers : routes.sends) {
      Index count = 0;
      for (Transfer const& transfer : transfers) count += transfer.box.numel();
      longest = std::max(longest, count);
    }
    longest = std::ranges::max(group_.host().all_gather(what, longest));
    if (longest == 0) return;
    reserve(std::min(window_bytes_, round_up<std::size_t>(bytes_of(longest, dtype), 8)));
    for (Index done = 0; done < longest; done += elements_in_window(dtype)) round(routes, dtype);
  }

  /// Collective.
  void reserve(std::size_t peer_bytes) {
    if (peer_bytes <= peer_bytes_) return;
    std::size_t const bytes = peer_bytes * static_cast<std::size_t>(group_.size());
    outgoing_.reset();
    incoming_.reset();
    peer_bytes_ = 0;
    outgoing_ = state_of(group_).transport().allocate(
        {.operation = Operation::allocate, .count = static_cast<Index>(bytes)});
    group_.host().together(what, [&] { incoming_ = state_of(group_).allocate(bytes); });
    peer_bytes_ = peer_bytes;
  }

  [[nodiscard]] Index elements_in_window(DType dtype) const {
    return static_cast<Index>(peer_bytes_ / size_of(dtype));
  }

  void round(Routes& routes, DType dtype) const {
    std::vector<Outgoing> sends;
    std::vector<Incoming> receives;
    std::vector<std::pair<Piece, Piece>> arrivals;
    for (std::size_t peer = 0; peer < routes.sends.size(); ++peer) {
      std::byte* const out = static_cast<std::byte*>(outgoing_.get()) + peer * peer_bytes_;
      std::byte* const in = static_cast<std::byte*>(incoming_.get()) + peer * peer_bytes_;
      sends.push_back({out, take(routes.sends[peer], out, dtype,
                                 [&](auto& staged, auto& own) { copy(staged, own, dtype); })});
      receives.push_back({in, take(routes.receives[peer], in, dtype, [&](auto& staged, auto& own) {
                            arrivals.emplace_back(own, staged);
                          })});
    }
    state_of(group_).transport().all_to_all(
        {.operation = Operation::uneven_all_to_all, .dtype = dtype}, sends, receives,
        group_.stream());
    group_.synchronize();
    for (auto const& [own, staged] : arrivals) copy(own, staged, dtype);
  }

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
