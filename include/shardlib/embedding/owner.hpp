#pragma once

#include <shardlib/embedding/routing.hpp>
#include <shardlib/embedding/sharded_tables.hpp>
#include <shardlib/embedding/wire_buffer.hpp>

#include <numeric>
#include <span>
#include <vector>

namespace shardlib::detail {

/// The half of a lookup that serves this rank's blocks: it takes requests, answers them, and logs
/// their gradients. See Note [Routing].
template <class Place>
class Owner {
 public:
  explicit Owner(ShardedTables<Place>& tables)
      : tables_{tables}, group_{tables.group()}, side_{tables.side_} {}

  /// Collective. The counts are of words, for each rank.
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
      for (Route const& route : tables_.routes_[static_cast<std::size_t>(group_.rank())]) {
        RequestInMessage const request = RequestInMessage::read(message_.host, at);
        requests_.push_back({request, route.shard});
        wire_.parcels.push_back(parcel_of(peer, route, request.segments));
        at = request.end();
      }
    }
  }

  /// Both ends of a route make the same.
  [[nodiscard]] Parcel parcel_of(int peer, Route const& route, Index rows) const {
    TableLayout const& layout = tables_.layout_for(route.feature);
    return {peer, rows, layout.columns(layout.column_block_of(route.block)).size(),
            !layout.is_replicated || peer == group_.rank()};
  }

  void answer() {
    RowCodec const codec = tables_.plan_.forward;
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

  /// Requests come rank by rank and feature by feature, which is the order in which a row's
  /// gradients are then added.
  void log_gradients() {
    make_room();
    for (std::size_t i = 0; i < requests_.size(); ++i) {
      auto const& [request, shard] = requests_[i];
      if (factor_of(i) == 0 || request.segments == 0) continue;
      Index const* const words = message_.host.data();
      auto const* const weights = reinterpret_cast<std::byte const*>(words + request.weights_at());
      float* const place = tables_.held_[shard].log.add(
          {words + request.starts_at(), words + request.ids_at()}, words + request.ids_at(),
          request.has_weights ? weights : nullptr, factor_of(i));
      Parcel const& parcel = wire_.parcels[i];
      decode_rows(tables_.plan_.backward, wire_.data_of(parcel), place, parcel.rows, parcel.width,
                  side_);
    }
  }

  [[nodiscard]] WireBuffer<Place>& wire() { return wire_; }
  [[nodiscard]] std::size_t bytes() const {
    return message_.bytes() + wire_.bytes() + unencoded_.bytes();
  }

 private:
  struct Request {
    RequestInMessage placed;
    std::size_t shard;
  };

  [[nodiscard]] RowSums sums_for(Request const& request) const {
    RequestInMessage const& placed = request.placed;
    Shard const& shard = tables_.shards_[request.shard];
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
  [[nodiscard]] float factor_of(std::size_t request) const {
    auto const sender = static_cast<std::size_t>(wire_.parcels[request].peer);
    return tables_.is_claimed(requests_[request].shard) ? tables_.factors_[sender] : 0;
  }

  void make_room() {
    expected_.assign(tables_.held_.size(), {});
    for (std::size_t i = 0; i < requests_.size(); ++i) {
      if (factor_of(i) == 0) continue;
      expected_[requests_[i].shard].first += requests_[i].placed.segments;
      expected_[requests_[i].shard].second += requests_[i].placed.ids;
    }
    for (std::size_t shard = 0; shard < expected_.size(); ++shard) {
      tables_.held_[shard].log.expect(group_, expected_[shard].first, expected_[shard].second,
                                      side_);
    }
  }

  ShardedTables<Place>& tables_;
  Group<Place> group_;
  StreamRef<Place> side_;
  Mirror<Index, Place> message_;
  /// Each has a parcel, in the same order.
  std::vector<Request> requests_;
  WireBuffer<Place> wire_;
  Scratch<float, Place> unencoded_;
  /// Segments and ids, by shard.
  std::vector<std::pair<Index, Index>> expected_;
};

}  // namespace shardlib::detail
