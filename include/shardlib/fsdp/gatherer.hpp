#pragma once

#include <shardlib/fsdp/buffer_pool.hpp>
#include <shardlib/fsdp/flat_unit.hpp>
#include <shardlib/fsdp/shard_groups.hpp>
#include <shardlib/fsdp/staged_gather.hpp>
#include <shardlib/tensor/source_status.hpp>

#include <algorithm>
#include <memory>
#include <span>
#include <vector>

// Note [A unit's states]
// A unit's weights are in one of three states, which the slot of its gather buffer records.
//
//               prefetch                 acquire
//   sharded  ------------>  gathered  ------------>  held
//            <------------            <------------
//          another unit takes        the last release
//        its buffer, or a write
//
// - Sharded: only the ranks' slices exist.
// - Gathered: the buffer holds the unit, or a gather into it is queued on the side stream.
//   `acquire` prefetches a sharded unit first, and makes the engine's stream wait for the gather.
// - Held: the engine has a view. Holds are counted. No other unit may take the buffer, and no shard
//   may be accessed.
//
// The strategies differ only in how many buffers there are: with one for each unit, a unit stays
// gathered until the next write. Where ranks read each other's slices in place, the same books are
// kept without memory, so that an engine meets the same rules on every transport. `keep_gathered`
// holds all units at once, outside these books. `purge` makes every unit sharded, and frees the
// buffers too.
//
// A unit's gradient buffer has holds of its own, from `acquire_gradients` to `finish_backward`. See
// Note [Rounds], in reducer.hpp.

namespace shardlib::detail {

/// Turns slices into whole units, and keeps writers and readers of the slices apart.
/// See Note [A unit's states].
///
/// A copying gather runs on the side stream, into the unit's buffer, unless that still holds it. In
/// place, the engine reads the slices themselves, and ranks meet before and after each write.
template <class Place>
class Gatherer {
 public:
  /// Collective.
  Gatherer(ShardGroups<Place> const& groups, ShardingPlan const& plan,
           std::span<FlatUnit<Place> const> units, ShardingOptions const& options, bool in_place)
      : groups_{groups},
        group_{groups.shard},
        side_{group_.side_stream()},
        plan_{plan},
        units_{units},
        options_{options},
        dtype_{plan.units.front().param_dtype},
        in_place_{in_place},
        pool_{group_, plan, plan.gathers, dtype_, "gather", !in_place},
        addresses_(units.size()) {
    if (stages_gathers(options)) staged();
  }

  [[nodiscard]] bool is_keeping() const { return is_keeping_; }
  [[nodiscard]] bool is_lending() const { return is_keeping_ || pool_.is_any_held(); }
  [[nodiscard]] bool is_gathered(std::size_t unit) { return pool_.slot(unit).unit == unit; }
  [[nodiscard]] bool is_held(std::size_t unit) { return pool_.is_held(unit); }

  /// The bytes that are allocated for gathers now, without those of `keep_all`.
  [[nodiscard]] std::size_t bytes() const {
    return pool_.bytes() + (staged_ ? staged_->bytes() : 0);
  }

  /// Collective. Does nothing if a live unit has the buffer.
  void prefetch(std::size_t unit) {
    if (is_keeping_ || is_gathered(unit) || pool_.is_blocked(unit)) return;
    auto& slot = pool_.slot(unit);
    if (!in_place_ && plan_.units[unit].gathered_size() > 0) {
      gather(unit, pool_.memory_for(unit));
      slot.communicated.record(side_);
    } else if (plan_.units[unit].gathered_size() > 0 && group_.size() > 1) {
      // A network would gather here, so ranks that differ must not pass on shared memory.
      imply_source(group_, groups_.world, groups_.model_number);
      group_.imply_all_gather(plan_.units[unit].name());
    }
    slot.unit = unit;
  }

  /// Collective, unless all units are kept.
  Gathered acquire(std::size_t unit, Pass pass, StreamRef<Place> stream) {
    auto& slot = pool_.slot(unit);
    if (!is_keeping_) {
      pool_.require_unblocked(unit);
      if (pass == Pass::backward) require_same_address(unit);
      prefetch(unit);
      ++slot.holds;
      if (pass == Pass::forward) addresses_[unit] = Address::promised;
    }
    TraceSpan const span = group_.trace_wait(plan_.units[unit].name(), stream);
    stream.wait(in_place_ || is_keeping_ ? written_ : slot.communicated);  // the engine reads it
    if (in_place_) return units_[unit].in_place();
    return plan_.units[unit].split(kept_.empty() ? slot.memory.data() : kept_[unit].data());
  }

  void release(std::size_t unit, StreamRef<Place> stream) {
    if (!is_keeping_) {
      pool_.require_held(unit, "release");
      --pool_.slot(unit).holds;
    }
    order_after(side_, stream, handed_over_);  // the next gather or write replaces the weights
  }

  /// Collective.
  Gathered gather_into(std::size_t unit, void* flat, StreamRef<Place> stream) {
    for_caller(stream, [&] { gather(unit, flat); });
    return plan_.units[unit].split(flat);
  }

  /// Collective.
  /// @pre There is a codec.
  void gather_codes_into(std::size_t unit, void* codes, void* scales, StreamRef<Place> stream) {
    for_caller(stream, [&] { staged().gather_codes(unit, units_[unit].trained(), codes, scales); });
  }

  /// Collective over `world`. Gathers every unit, until `stop_keeping`.
  void keep_all(HostChannel const& world) {
    require_at_rest("keep_gathered");
    std::vector<Buffer<std::byte, Place>> kept;
    world.together("keep_gathered", [&] {
      for (std::size_t unit = 0; !in_place_ && !pool_.is_roomy() && unit < units_.size(); ++unit) {
        auto const bytes = static_cast<Index>(bytes_of(plan_.units[unit].gathered_size(), dtype_));
        kept.emplace_back(bytes, side_, group_.allocator());
      }
    });
    for (std::size_t unit = 0; unit < units_.size(); ++unit) {
      if (kept.empty()) {
        prefetch(unit);
      } else {
        gather(unit, kept[unit].data());
      }
    }
    written_.record(side_);
    kept_ = std::move(kept);
    is_keeping_ = true;
  }

  /// The buffers are freed on the side stream, which has waited for each release.
  void stop_keeping() noexcept {
    kept_.clear();
    is_keeping_ = false;
  }

  /// Runs work on the side stream, between the earlier and the later work of the caller's.
  void for_caller(StreamRef<Place> stream, Callback<void()> work) {
    run_between(stream, side_, handed_over_, work);
  }

  /// Collective. Frees all memory that gathers use. Each buffer is allocated again when it is
  /// needed.
  void purge() {
    require_at_rest("purge");
    for_caller(group_.stream(), [] {});  // the frees are queued there, behind gathers and readers
    pool_.free_memory();
    staged_.reset();
    std::ranges::replace(addresses_, Address::promised, Address::freed);
  }

  /// The weights have changed, so no backward can need the addresses of an earlier forward.
  void forget_addresses() { std::ranges::fill(addresses_, Address::unpromised); }

  /// Collective. Afterwards no other rank reads this rank's slices.
  void begin_write(StreamRef<Place> stream) {
    require_at_rest("the shards cannot be accessed yet");
    meet_peers(stream);
  }

  /// Collective. The slices have been written, so whatever was gathered is stale.
  void end_write(StreamRef<Place> stream) {
    require_at_rest("the shards cannot be written yet");
    pool_.forget_contents();
    if (staged_) staged_->forget_copies();
    order_after(side_, stream, written_);  // gathers read what was written
    meet_peers(stream);
  }

 private:
  /// Whether the engine may have saved pointers into a unit since the weights last changed.
  enum class Address : std::uint8_t { unpromised, promised, freed };

  void require_same_address(std::size_t unit) const {
    if (addresses_[unit] != Address::freed) return;
    throw UsageError("`purge` has freed unit ", quote(plan_.units[unit].name()),
                     " since its forward, so backward would find it at another address. Purge "
                     "after the backward pass, or run the forward again.");
  }

  void require_at_rest(std::string_view call) const {
    if (is_keeping_) throw UsageError(call, ": the units are kept gathered. End that scope first.");
    pool_.require_none_held(call);
  }

  /// Collective if it has to allocate.
  StagedGather<Place>& staged() {
    if (!staged_)
      staged_ = std::make_unique<StagedGather<Place>>(groups_.levels, plan_, options_, dtype_);
    return *staged_;
  }

  void meet_peers(StreamRef<Place> stream) const {
    if (in_place_ && group_.size() > 1) group_.barrier(stream);
  }

  void gather(std::size_t unit, void* memory) {
    imply_source(group_, groups_.world, groups_.model_number);
    if (!stages_gathers(options_)) return units_[unit].gather(memory, side_);
    staged().gather(unit, units_[unit].trained(), memory);
    units_[unit].gather_frozen(memory, side_);
  }

  ShardGroups<Place> const& groups_;
  Group<Place> group_;
  StreamRef<Place> side_;
  ShardingPlan const& plan_;
  std::span<FlatUnit<Place> const> units_;
  ShardingOptions const& options_;
  DType dtype_;
  bool in_place_;
  BufferPool<Place> pool_;
  std::vector<Address> addresses_;
  /// Null unless gathers are staged, and also from a purge until the next gather.
  std::unique_ptr<StagedGather<Place>> staged_;
  bool is_keeping_ = false;
  /// A buffer for each unit, while all are kept and the pool cannot hold them all.
  std::vector<Buffer<std::byte, Place>> kept_;
  typename Place::Event written_;
  typename Place::Event handed_over_;
};

}  // namespace shardlib::detail
