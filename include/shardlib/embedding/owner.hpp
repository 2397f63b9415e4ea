#pragma once

#include <shardlib/embedding/held_blocks.hpp>
#include <shardlib/embedding/routing.hpp>
#include <shardlib/embedding/wire_buffer.hpp>
#include <shardlib/tensor/ledger.hpp>

#include <numeric>
#include <span>
#include <vector>

namespace shardlib::detail {

/// The parcel that answers a request of `rows` segments. Both ends of the route make the same one.
inline Parcel parcel_of(Route const& route, int own_rank, int peer, Index rows) {
  TableLayout const& layout = *route.layout;
  return {peer, rows, layout.columns(layout.column_block_of(route.block)).size(),
          !layout.is_replicated || peer == own_rank};
}

/// The half of a lookup that serves this rank's blocks: it takes requests, answers them, and logs
/// their gradients. See Note [Routing].
template <class Place>
class Owner {
 public:
  /// `routes` are those that end at this rank's `blocks`. Both must outlive it.
  Owner(Group<Place> const& group, std::span<Route const> routes, HeldBlocks<Place>& blocks)
      : group_{group}, side_{group.side_stream()}, routes_{routes}, blocks_{blocks} {}

  /// Collective. Exchanges the ranks' messages. The counts are in 64-bit words, one for each rank.
  void receive(Mirror<Index, Place>& outgoing, std::span<Index const> send_counts,
               std::span<Index const> receive_counts) {
    fit(message_.host, std::accumulate(receive_counts.begin(), receive_counts.end(), Index{0}));
    std::span const out{outgoing.upload(group_, side_), outgoing.host.size()};
    std::span const in{message_.reserve(group_, side_), message_.host.size()};
    group_.all_to_all(out, send_counts, in, receive_counts, side_);
    message_.download(group_, side_);
    requests_.clear();
    wire_.parcels.clear();
    Index at = 0;
    for (int peer = 0; peer < group_.size(); ++peer) {
      for (Route const& route : routes_) {
        RequestInMessage const request = RequestInMessage::read(message_.host, at);
        requests_.push_back({request, route.held});
        wire_.parcels.push_back(parcel_of(route, group_.rank(), peer, request.segments));
        at = request.end();
      }
    }
  }

  /// Sums the rows of each request into its parcel.
  void answer(RowCodec codec) {
    bool const is_direct = codec.wire == Wire::fp32;
    wire_.lay_out(group_, codec, true, side_);
    for (std::size_t i = 0; i < requests_.size(); ++i) {
      Parcel const& parcel = wire_.parcels[i];
      if (!parcel.is_answered) continue;
      float* const out = is_direct ? reinterpret_cast<float*>(wire_.data_of(parcel))
                                   : unencoded_.reserve(group_, parcel.rows * parcel.width, side_);
      Loops<Place>::for_each_row(side_, parcel.rows,
                                 WriteRowSums{sums_for(requests_[i]), out, parcel.width});
      if (!is_direct)
        encode_rows(codec, out, wire_.data_of(parcel), parcel.rows, parcel.width, side_);
    }
  }

  /// Logs the parcels' gradients, each times the factor of its sender's entry in `round`. Requests
  /// come rank by rank and feature by feature, and a row's gradients are added in that order.
  void log_gradients(RowCodec codec, std::span<LedgerEntry const> round) {
    make_room(round);
    for (std::size_t i = 0; i < requests_.size(); ++i) {
      auto const& [request, block] = requests_[i];
      if (factor_of(i, round) == 0 || request.segments == 0) continue;
      Index const* const words = message_.host.data();
      auto const* const weights = reinterpret_cast<std::byte const*>(words + request.weights_at());
      float* const place = blocks_.log(block).add(
          {words + request.starts_at(), words + request.ids_at()}, words + request.ids_at(),
          request.has_weights ? weights : nullptr, factor_of(i, round));
      Parcel const& parcel = wire_.parcels[i];
      decode_rows(codec, wire_.data_of(parcel), place, parcel.rows, parcel.width, side_);
    }
  }

  [[nodiscard]] WireBuffer<Place>& wire() { return wire_; }
  [[nodiscard]] std::size_t bytes() const {
    return message_.bytes() + wire_.bytes() + unencoded_.bytes();
  }

 private:
  struct Request {
    RequestInMessage placed;
    std::size_t block;  ///< An index into `blocks_`.
  };

  [[nodiscard]] RowSums sums_for(Request const& request) const {
    RequestInMessage const& placed = request.placed;
    Shard const& shard = blocks_.shards()[request.block];
    Index const* const words = message_.data();
    auto const* const weights = reinterpret_cast<float const*>(words + placed.weights_at());
    return {shard.data,
            shard.dtype,
            shard.box.sizes[1],
            shard.box.sizes[1],
            words + placed.starts_at(),
            words + placed.ids_at(),
            placed.has_weights ? weights : nullptr,
            placed.ids};
  }

  /// The factor of its sender's micro-batch, or 0 if no optimizer wants its gradient.
  [[nodiscard]] float factor_of(std::size_t request, std::span<LedgerEntry const> round) const {
    auto const sender = static_cast<std::size_t>(wire_.parcels[request].peer);
    return blocks_.is_claimed(requests_[request].block) ? static_cast<float>(round[sender].factor)
                                                        : 0;
  }

  /// Grows each log once, for all the requests of this pass.
  void make_room(std::span<LedgerEntry const> round) {
    expected_.assign(blocks_.size(), {});
    for (std::size_t i = 0; i < requests_.size(); ++i) {
      if (factor_of(i, round) == 0) continue;
      expected_[requests_[i].block].first += requests_[i].placed.segments;
      expected_[requests_[i].block].second += requests_[i].placed.ids;
    }
    for (std::size_t block = 0; block < expected_.size(); ++block)
      blocks_.log(block).expect(group_, expected_[block].first, expected_[block].second, side_);
  }

  Group<Place> group_;
  StreamRef<Place> side_;
  std::span<Route const> routes_;
  HeldBlocks<Place>& blocks_;
  Mirror<Index, Place> message_;
  /// Request i is answered by parcel i of `wire_`.
  std::vector<Request> requests_;
  WireBuffer<Place> wire_;
  Scratch<float, Place> unencoded_;
  /// For each block, the segments and the ids that this pass will log.
  std::vector<std::pair<Index, Index>> expected_;
};

}  // namespace shardlib::detail
