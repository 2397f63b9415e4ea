#pragma once

#include <shardlib/tensor/transfer_plan.hpp>

#include <algorithm>
#include <map>

namespace shardlib::detail {

/// Finds the routes of one batch that begin or end on one rank. Both ends of a pair find its routes
/// in the same order: by the destination's cell, its holder, and then the source's cell.
class RouteFinder {
 public:
  using Visit = Callback<void(int peer, TransferPlan::Route const&)>;

  RouteFinder(LaidOutTensor const& from, Layout const& to, std::uint32_t batch, int rank)
      : name_{from.name}, from_{*from.layout}, to_{to}, batch_{batch}, rank_{rank} {}

  /// The peer is this rank itself for what it holds already.
  void find_arrivals(Visit visit) const {
    for (std::size_t const wanted : to_.held_by(rank_)) {
      Layout::Cell const& cell = to_.cells()[wanted];
      for (std::size_t holder = 0; holder < cell.holders.size(); ++holder) {
        if (cell.holders[holder].rank != rank_) continue;
        std::uint64_t marks = 0;
        for (std::size_t const offered : from_.meeting(cell.box)) {
          int const primaries = from_.cells()[offered].primaries;
          if (primaries == 0) continue;
          auto const [sender, route] = choose(offered, wanted, holder);
          marks += tiling_mark(route.box) * static_cast<std::uint64_t>(primaries);
          visit(sender, route);
        }
        if (marks == tiling_mark(cell.box)) continue;
        throw ShapeError("the ranks do not hold each element of the box ", cell.box, " of ",
                         quote(name_), " once. Use the group that holds all of the tensor, with ",
                         "each element primary on one rank.");
      }
    }
  }

  void find_departures(Visit visit) const {
    std::map<std::size_t, std::vector<std::size_t>> offers;  // by the destination's cell
    for (std::size_t const offered : from_.held_by(rank_)) {
      Layout::Cell const& cell = from_.cells()[offered];
      if (cell.primaries == 0) continue;
      for (std::size_t const wanted : to_.meeting(cell.box)) offers[wanted].push_back(offered);
    }
    for (auto const& [wanted, own] : offers) {
      auto const& receivers = to_.cells()[wanted].holders;
      for (std::size_t holder = 0; holder < receivers.size(); ++holder) {
        if (receivers[holder].rank == rank_) continue;
        for (std::size_t const offered : own) {
          auto const [sender, route] = choose(offered, wanted, holder);
          if (sender == rank_) visit(receivers[holder].rank, route);
        }
      }
    }
  }

 private:
  static Layout::Holder const* holder_on(int rank, Layout::Cell const& cell) {
    auto const found = std::ranges::lower_bound(cell.holders, rank, {}, &Layout::Holder::rank);
    return found != cell.holders.end() && found->rank == rank ? &*found : nullptr;
  }

  /// Who gives one holder of a destination's cell its part of a source's cell, and by what route.
  [[nodiscard]] std::pair<int, TransferPlan::Route> choose(std::size_t offered, std::size_t wanted,
                                                           std::size_t holder) const {
    Layout::Cell const& source = from_.cells()[offered];
    Layout::Cell const& destination = to_.cells()[wanted];
    Layout::Holder const& receiver = destination.holders[holder];
    Layout::Holder const* sender =
        source.only_source ? &*source.only_source : holder_on(receiver.rank, source);
    std::size_t const turn = batch_ + offered + wanted * destination.holders.size() + holder;
    if (sender == nullptr) sender = &source.holders[turn % source.holders.size()];
    return {sender->rank,
            {intersection(source.box, destination.box), batch_, sender->piece, receiver.piece}};
  }

  std::string_view name_;
  Layout const& from_;
  Layout const& to_;
  std::uint32_t batch_;
  int rank_;
};

inline std::vector<TransferPlan::Batch> batches_of(std::span<LaidOutTensor const> from,
                                                   std::span<LaidOutTensor const> to) {
  std::vector<TransferPlan::Batch> batches;
  std::map<std::tuple<Layout const*, Layout const*, DType>, std::size_t> positions;
  for (std::size_t i = 0; i < from.size(); ++i) {
    DType const wire = size_of(to[i].dtype) < size_of(from[i].dtype) ? to[i].dtype : from[i].dtype;
    auto const [position, is_new] =
        positions.try_emplace({from[i].layout.get(), to[i].layout.get(), wire}, batches.size());
    if (is_new) batches.push_back({{}, wire});
    batches[position->second].tensors.push_back(i);
  }
  return batches;
}

SHARDLIB_BODY TransferPlan::TransferPlan(std::span<LaidOutTensor const> from,
                                         std::span<LaidOutTensor const> to, int rank, int ranks)
    : batches_{batches_of(from, to)} {
  std::map<int, Step> by_shift;
  auto const step = [&](int shift) -> Step& {
    Step empty{(rank + shift) % ranks, {}, (rank + ranks - shift) % ranks, {}};
    return by_shift.try_emplace(shift, std::move(empty)).first->second;
  };
  auto const add = [&](Message& message, Route const& route) {
    Batch const& batch = batches_[route.batch];
    message.routes.push_back(route);
    message.bytes += padded_bytes(route.box, batch.wire) * batch.tensors.size();
  };
  for (std::uint32_t batch = 0; batch < batches_.size(); ++batch) {
    std::size_t const first = batches_[batch].tensors.front();
    RouteFinder const finder{from[first], *to[first].layout, batch, rank};
    finder.find_arrivals([&](int peer, Route const& route) {
      add(peer == rank ? local_ : step((rank + ranks - peer) % ranks).received, route);
    });
    finder.find_departures([&](int peer, Route const& route) {
      add(step((peer + ranks - rank) % ranks).sent, route);
    });
  }
  steps_.reserve(by_shift.size());
  for (auto& [shift, each] : by_shift) steps_.push_back(std::move(each));
}

}  // namespace shardlib::detail
