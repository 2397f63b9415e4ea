#pragma once

#include <shardlib/embedding/block_store.hpp>
#include <shardlib/embedding/held_blocks.hpp>
#include <shardlib/embedding/routing.hpp>
#include <shardlib/embedding/wire_buffer.hpp>

#include <span>
#include <vector>

namespace shardlib::detail {

inline Range columns_of(Route const& route) {
  return route.layout->columns(route.layout->column_block_of(route.block));
}

/// The parcel that answers a request of `rows` segments. Both ends of the route make the same one.
inline Parcel parcel_of(Route const& route, int own_rank, int peer, Index rows) {
  return {peer, rows, columns_of(route).size(), !route.layout->is_replicated || peer == own_rank};
}

/// The half of a lookup that serves this rank's blocks: it takes requests, answers them, and logs
/// their gradients. See Note [Routing].
template <class Place>
class Owner {
 public:
  /// `routes` are those that end at this rank's `blocks`. They and the `store` must outlive it.
  Owner(Group<Place> const& group, std::span<Route const> routes, HeldBlocks<Place>& blocks,
        BlockStore<Place>& store)
      : group_{group},
        side_{group.side_stream()},
        routes_{routes},
        blocks_{blocks},
        store_{store},
        wire_{group} {}
  Owner(Owner const&) = delete;
  Owner& operator=(Owner const&) = delete;
  ~Owner() { store_.finish_fetching(); }

  /// Collective. Exchanges the ranks' messages. This rank's has `sent_words` for each peer, and
  /// `size_of(peer, route)` is what a peer has said of a request.
  void receive(std::span<Index const> sent, std::span<Index const> sent_words,
               Callback<RequestSize(int, std::size_t)> size_of) {
    store_.finish_fetching();
    wanted_.clear();
    message_words_.assign(static_cast<std::size_t>(group_.size()), 0);
    Index total = 0;
    for_each_route([&](int peer, std::size_t route) {
      Index const words = size_of(peer, route).words();
      message_words_[static_cast<std::size_t>(peer)] += words;
      total += words;
    });
    Index* next = message_.reserve(group_, total, side_);
    group_.all_to_all(sent, sent_words, std::span{next, next + total}, message_words_, side_);
    requests_.clear();
    wire_.parcels.clear();
    for_each_route([&](int peer, std::size_t route) {
      RequestSize const size = size_of(peer, route);
      Index const* const ids = next + size.start_words();
      auto const* const weights = reinterpret_cast<float const*>(ids + size.ids.size());
      Ragged const segments{size.start_words() > 0 ? next : nullptr, size.answers.size(),
                            size.ids.size()};
      requests_.push_back(
          {routes_[route].held, {segments, ids, size.weight_words() > 0 ? weights : nullptr}, ids});
      wire_.parcels.push_back(parcel_of(routes_[route], group_.rank(), peer, segments.count));
      next += size.words();
    });
  }

  /// Puts the ids of all requests to each block that `is_wanted` into one array, `rows_of(block)`.
  /// Kernels may then change them there, and must write `places_of(block)` before `answer`.
  void gather(Callback<bool(std::size_t)> is_wanted) {
    gathered_.assign(blocks_.size(), {});
    for (Request const& request : requests_)
      gathered_[request.block].end += is_wanted(request.block) ? request.uses.segments.size : 0;
    Index total = 0;
    for (Range& range : gathered_) {
      total += range.end;
      range.begin = range.end = total - range.end;
    }
    rows_.reserve(group_, total, side_);
    places_.reserve(group_, total, side_);
    for (Request& request : requests_) {
      if (!is_wanted(request.block)) continue;
      Index const count = request.uses.segments.size;
      Index const at =
          std::exchange(gathered_[request.block].end, gathered_[request.block].end + count);
      copies_.add({request.uses.rows, rows_.data() + at}, count);
      request.uses.rows = rows_.data() + at;
      request.places = (store_.has_cache(request.block) ? places_ : rows_).data() + at;
    }
    copies_.run(group_, side_);
  }

  /// @{
  /// The rows that a gathered block's gradients are logged under, and where their values are read.
  [[nodiscard]] std::span<Index> rows_of(std::size_t block) const { return part_of(rows_, block); }
  [[nodiscard]] std::span<Index> places_of(std::size_t block) const {
    return part_of(places_, block);
  }
  /// @}

  /// Notes the gathered rows of the blocks that have a cache, whose places `answer` will find.
  void want_cached_rows() {
    wanted_.clear();
    for (std::size_t block = 0; block < blocks_.size(); ++block) {
      if (!store_.has_cache(block)) continue;
      std::span const rows = rows_of(block);
      wanted_.push_back({block, {rows.data(), std::ssize(rows), places_of(block).data(), true}});
    }
  }

  /// Starts to fetch those rows, and does not wait for them.
  void fetch_ahead() { store_.start_fetching(wanted_); }

  /// Sums the rows of each request into its parcel.
  void answer(RowCodec codec) {
    store_.fetch(wanted_);
    wire_.lay_out(codec, true);
    for (std::size_t i = 0; i < requests_.size(); ++i) {
      auto const& [block, uses, places] = requests_[i];
      Parcel const& parcel = wire_.parcels[i];
      if (!parcel.is_answered) continue;
      Shard const& shard = blocks_.shards()[block];
      wire_.write(parcel, {store_.weights(block), shard.dtype, parcel.width, parcel.width,
                           uses.segments.starts, places, uses.weights, uses.segments.size});
    }
    wire_.flush();
  }

  /// Logs the parcels' gradients, each times its sender's factor, which is in the placement's
  /// memory. Requests come rank by rank and feature by feature, and a row's gradients are added in
  /// that order.
  void log_gradients(float const* factors) {
    make_room();
    for (std::size_t i = 0; i < requests_.size(); ++i) {
      auto const& [block, uses, places] = requests_[i];
      if (!blocks_.is_claimed(block) || uses.segments.size == 0) continue;
      Parcel const& parcel = wire_.parcels[i];
      wire_.read(parcel, blocks_.log(block).add(uses, factors + parcel.peer, logging_));
    }
    logging_.run(group_, side_);
    wire_.flush();
  }

  [[nodiscard]] WireBuffer<Place>& wire() { return wire_; }
  [[nodiscard]] std::size_t bytes() const {
    return message_.bytes() + wire_.bytes() + rows_.bytes() + places_.bytes();
  }

 private:
  struct Request {
    std::size_t block;  ///< An index into `blocks_`.
    RowUses uses;
    Index const* places;
  };

  template <class Visit>
  void for_each_route(Visit visit) const {
    for (int peer = 0; peer < group_.size(); ++peer) {
      for (std::size_t route = 0; route < routes_.size(); ++route) visit(peer, route);
    }
  }

  [[nodiscard]] std::span<Index> part_of(Scratch<Index, Place> const& array,
                                         std::size_t block) const {
    return {array.data() + gathered_[block].begin, array.data() + gathered_[block].end};
  }

  /// Grows each log once, for all the requests of this pass.
  void make_room() {
    expected_.assign(blocks_.size(), {});
    for (auto const& [block, uses, places] : requests_) {
      if (!blocks_.is_claimed(block)) continue;
      expected_[block].first += uses.segments.count;
      expected_[block].second += uses.segments.size;
    }
    for (std::size_t block = 0; block < expected_.size(); ++block)
      blocks_.log(block).expect(group_, expected_[block].first, expected_[block].second, side_);
  }

  Group<Place> group_;
  StreamRef<Place> side_;
  std::span<Route const> routes_;
  HeldBlocks<Place>& blocks_;
  BlockStore<Place>& store_;
  /// The requests of all ranks, and the words from each.
  Scratch<Index, Place> message_;
  std::vector<Index> message_words_;
  /// Request i is answered by parcel i of `wire_`.
  std::vector<Request> requests_;
  WireBuffer<Place> wire_;
  /// Each block's part of `rows_` and of `places_`.
  std::vector<Range> gathered_;
  Scratch<Index, Place> rows_;
  Scratch<Index, Place> places_;
  Launches<CopyIndices, Place> copies_;
  std::vector<WantedOfBlock> wanted_;
  /// For each block, the segments and the ids that this pass will log.
  std::vector<std::pair<Index, Index>> expected_;
  UseLogger<Place> logging_;
};

}  // namespace shardlib::detail
