#pragma once

#include <shardlib/tensor/redistribute.hpp>

namespace shardlib::detail {

SHARDLIB_BODY Redistributor::Redistributor(AnyGroup const& group, std::size_t staging_bytes)
    : group_{group}, window_bytes_{window_for(group, staging_bytes)} {
  group_.host().agree("the staging budget", concat(staging_bytes, " bytes"));
}

SHARDLIB_BODY void Redistributor::run(std::string_view name, DType dtype,
                                      std::span<Piece const> from, std::span<Piece const> to) {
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

SHARDLIB_BODY std::size_t Redistributor::window_for(AnyGroup const& group,
                                                    std::size_t staging_bytes) {
  std::size_t const share = staging_bytes / 2 / static_cast<std::size_t>(group.size());
  return std::clamp<std::size_t>(share / 8 * 8, 8, group.chunk_bytes());
}

SHARDLIB_BODY void Redistributor::copy(Piece const& to, Piece const& from, DType dtype) const {
  if (to.data == from.data && to.box == from.box) return;
  copy_common(to, from, dtype, [&](RowCopy const& rows) { group_.copy_rows(rows); });
}

SHARDLIB_BODY bool Redistributor::copy_if_held(Piece const& piece, std::span<Piece const> from,
                                               BoxIndex const& held, DType dtype) const {
  for (std::size_t const i : held.meeting(piece.box)) {
    if (intersection(piece.box, from[i].box) != piece.box) continue;
    copy(piece, from[i], dtype);
    return true;
  }
  return piece.box.numel() == 0;
}

SHARDLIB_BODY Redistributor::Routes Redistributor::plan(std::string_view name,
                                                        std::span<Piece const> offered,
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

SHARDLIB_BODY void Redistributor::exchange(Routes& routes, DType dtype) {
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

SHARDLIB_BODY void Redistributor::reserve(std::size_t peer_bytes) {
  if (peer_bytes <= peer_bytes_) return;
  std::size_t const bytes = peer_bytes * static_cast<std::size_t>(group_.size());
  outgoing_.reset();
  incoming_.reset();
  peer_bytes_ = 0;
  outgoing_ = group_.allocate(bytes);
  group_.host().together(what, [&] { incoming_ = group_.allocate_local(bytes); });
  peer_bytes_ = peer_bytes;
}

SHARDLIB_BODY void Redistributor::round(Routes& routes, DType dtype) const {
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
  group_.all_to_all(sends, receives, dtype);
  group_.synchronize();
  for (auto const& [own, staged] : arrivals) copy(own, staged, dtype);
}

}  // namespace shardlib::detail
