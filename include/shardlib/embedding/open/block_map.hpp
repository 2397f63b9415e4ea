#pragma once

#include <shardlib/comm/group.hpp>
#include <shardlib/embedding/open/row_moves.hpp>

#include <memory>
#include <vector>

namespace shardlib::detail {

/// Owns the map of one block of an open table, and works on the side stream. No call communicates.
/// See Note [Open ids].
template <class Place>
class BlockMap {
 public:
  /// It is ready once the group's stream has been waited for. A rank that has no block of the table
  /// has a map with no rows.
  BlockMap(Group<Place> const& group, TableLayout const& layout, bool has_block)
      : group_{group}, side_{group.side_stream()}, most_ids_{has_block ? layout.most_ids() : 0} {
    map_.state = zeros<MapState>(1);
    if (!has_block) return;
    map_.usable_rows = layout.stored_rows() - 1;
    map_.ids = zeros<Index>(layout.stored_rows());
    map_.last_uses = zeros<Index>(layout.stored_rows());
    map_.places = zeros<MapIndex>(map_.usable_rows);
    map_.free_rows = zeros<MapIndex>(map_.usable_rows);
    // A slot is taken for each place that is used, so a third of them always stay vacant.
    map_.slot_count = 3 * most_ids_ + 1;
    map_.slots = zeros<MapIndex>(map_.slot_count);
    UseQueue& queue = map_.queue;
    queue.length = 2 * most_ids_;
    queue.first_leaf = 1;
    for (Index leaves = UseQueue::fan_out; leaves * UseQueue::fan_out < queue.length;
         leaves *= UseQueue::fan_out)
      queue.first_leaf += leaves;
    queue.rows = zeros<MapIndex>(queue.length);
    queue.counts = zeros<MapIndex>(queue.nodes());
    run({Pass::free_rows, Pass::clear}, group.stream());
  }

  [[nodiscard]] IdMap const& view() const { return map_; }

  /// Where in the queue a lookup of so many ids puts its rows. It closes the holes if it must.
  Index make_room(Index ids) {
    if (queue_end_ + std::min(ids, most_ids_) > map_.queue.length) {
      run({Pass::close_holes, Pass::clear, Pass::fill}, side_);
      queue_end_ = most_ids_;
    }
    return queue_end_;
  }
  /// The host does not know how many of the ids were distinct, so it leaves holes for the others.
  void take_room(Index ids) { queue_end_ += std::min(ids, most_ids_); }

  /// @{
  /// The host waits.
  [[nodiscard]] MapState state() const { return download(map_.state, 1).front(); }
  [[nodiscard]] std::vector<MapIndex> places() const {
    return download(map_.places, map_.usable_rows);
  }
  [[nodiscard]] HostIds first_rows(Index count) const {
    return {download(map_.ids, count), download(map_.last_uses, count)};
  }
  void set_state(MapState const& state) { upload(map_.state, std::span{&state, 1}); }
  /// @}

  /// Builds it from the ids and last uses of all rows but these. The host waits.
  void adopt(std::string_view table, std::span<MapIndex const> free_rows) {
    queue_end_ = map_.usable_rows - std::ssize(free_rows);
    std::vector const places = places_by_age(table, first_rows(map_.usable_rows), free_rows);
    upload(map_.places, std::span{places});
    upload(map_.free_rows, free_rows);
    set_state({{.held = queue_end_}, 0});
    run({Pass::clear, Pass::fill}, side_);
  }

 private:
  using Pass = RebuildMap::Pass;

  template <class T>
  T* zeros(Index count) {
    Buffer const buffer = local_buffer<T>(group_, count);
    Place::zero(buffer.data(), buffer.bytes(), group_.stream());
    memory_.push_back(buffer.share());
    return buffer.data();
  }

  void run(std::initializer_list<Pass> passes, StreamRef<Place> stream) const {
    for (Pass const pass : passes) {
      RebuildMap const rebuild{map_, pass};
      shardlib::for_each(stream, rebuild.threads(), rebuild);
    }
  }

  template <class T>
  [[nodiscard]] std::vector<T> download(T const* data, Index count) const {
    std::vector<T> values(static_cast<std::size_t>(count));
    read_back(group_, values.data(), data, values.size() * sizeof(T), side_);
    return values;
  }

  template <class T>
  void upload(T* to, std::span<T const> values) const {
    group_.synchronize(side_);  // a copy from pageable memory would wait with no deadline
    Place::copy(to, values.data(), values.size_bytes(), side_);
  }

  Group<Place> group_;
  StreamRef<Place> side_;
  Index most_ids_;
  std::vector<std::shared_ptr<void>> memory_;
  IdMap map_{};
  Index queue_end_ = 0;
};

}  // namespace shardlib::detail
