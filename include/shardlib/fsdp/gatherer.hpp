#pragma once

#include <shardlib/fsdp/buffer_pool.hpp>
#include <shardlib/fsdp/flat_param_handle.hpp>

#include <span>

namespace shardlib::detail {

/// Whether a unit's slices already form one array, so that nothing needs gathering.
template <class Place>
bool gathers_in_place(Group<Place> const& world, ShardingPlan const& plan,
                      ShardingOptions const& options) {
  return plan.shards == 1 ||
         (!options.copying_gather && state_of(world).transport->peer_memory() != nullptr);
}

/// Turns slices into whole units, and keeps writers and readers of the slices apart.
///
/// A copying gather runs on the side stream, into the unit's buffer, unless that still holds it. In
/// place, the engine reads the slices themselves, and ranks meet before and after each write.
template <class Precision, class Place>
class Gatherer {
 public:
  using Handle = FlatParamHandle<Precision, Place>;
  using Param = typename Precision::Param;

  /// Collective.
  Gatherer(Group<Place> const& shard_group, ShardingPlan const& plan,
           std::span<Handle const> handles, bool in_place)
      : group_{shard_group},
        side_{state_of(shard_group).resources->side_stream()},
        handles_{handles},
        in_place_{in_place},
        pool_{shard_group, plan, plan.gathers, "gather", !in_place} {}

  [[nodiscard]] bool is_gathered(std::size_t unit) { return pool_.slot(unit).unit == unit; }

  /// Collective. Does nothing if a live unit has the buffer.
  void prefetch(std::size_t unit) {
    if (is_gathered(unit) || pool_.is_blocked(unit)) return;
    auto& slot = pool_.slot(unit);
    if (!in_place_ && handles_[unit].layout().size() > 0) {
      handles_[unit].gather(pool_.memory(unit), side_);
      slot.communicated.record(side_);
    }
    slot.unit = unit;
  }

  /// Collective.
  Param const* acquire(std::size_t unit, StreamRef<Place> stream) {
    pool_.require_unblocked(unit);
    prefetch(unit);
    auto& slot = pool_.slot(unit);
    stream.wait(in_place_ ? written_ : slot.communicated);  // the engine reads the weights
    ++slot.holds;
    return in_place_ ? all_slices(unit) : slot.memory.data();
  }

  void release(std::size_t unit, StreamRef<Place> stream) {
    pool_.require_held(unit, "release");
    --pool_.slot(unit).holds;
    order_after(side_, stream, handed_over_);  // the next gather or write replaces the weights
  }

  /// Collective.
  void gather_into(std::size_t unit, std::span<Param> flat, StreamRef<Place> stream) {
    order_after(side_, stream, handed_over_);  // the caller's earlier work may use the memory
    handles_[unit].gather(flat, side_);
    order_after(stream, side_, handed_over_);  // its later work reads the weights
  }

  /// Collective. Afterwards no other rank reads this rank's slices.
  void begin_write(StreamRef<Place> stream) {
    pool_.require_none_held("the shards cannot be accessed yet");
    meet_peers(stream);
  }

  /// Collective. What was gathered is stale.
  void end_write(StreamRef<Place> stream) {
    pool_.require_none_held("the shards cannot be written yet");
    pool_.forget_contents();
    order_after(side_, stream, written_);  // gathers read what was written
    meet_peers(stream);
  }

 private:
  void meet_peers(StreamRef<Place> stream) const {
    if (in_place_ && group_.size() > 1) group_.barrier(stream);
  }

  [[nodiscard]] Param const* all_slices(std::size_t unit) const {
    Param const* const own = handles_[unit].compute_slice().data();
    if (group_.size() == 1) return own;
    return static_cast<Param const*>(state_of(group_).transport->peer_memory()->all_buffers(own));
  }

  Group<Place> group_;
  StreamRef<Place> side_;
  std::span<Handle const> handles_;
  bool in_place_;
  BufferPool<Param, Place> pool_;
  typename Place::Event written_;
  typename Place::Event handed_over_;
};

}  // namespace shardlib::detail
