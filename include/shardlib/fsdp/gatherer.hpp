#pragma once

#include <shardlib/fsdp/buffer_pool.hpp>
#include <shardlib/fsdp/class_slices.hpp>
#include <shardlib/fsdp/lent_unit.hpp>
#include <shardlib/fsdp/staged_gather.hpp>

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
// - Gathered: the buffer holds the unit, or a gather into it is queued on the gather stream.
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
/// A copying gather runs on the gather stream, into the unit's buffer, unless that still holds it.
/// In place, the engine reads the slices themselves, and ranks meet before and after each write.
template <class Place>
class Gatherer {
 public:
  /// Collective.
  Gatherer(MeshGroups<Place> const& groups, std::span<ClassSlices<Place> const> classes)
      : groups_{groups},
        stream_{gather_stream_of(groups.world)},
        plan_{classes.front().kind.plan},
        dtype_{plan_.units.front().param_dtype},
        pool_{plan_, plan_.gathers, "gather"},
        addresses_(plan_.units.size()) {
    for (ClassSlices<Place> const& slices : classes) {
      pool_.add_class(slices.groups.shard, slices.kind.plan.gathers,
                      slices.gathers_in_place ? 0 : size_of(dtype_));
      classes_.push_back({&slices, classes_.size()});
      if (stages_gathers(slices.kind.options)) staged(classes_.back());
    }
  }

  [[nodiscard]] StreamRef<Place> stream() const { return stream_; }
  [[nodiscard]] bool is_keeping() const { return is_keeping_; }
  [[nodiscard]] bool is_lending() const { return is_keeping_ || pool_.is_any_held(); }
  [[nodiscard]] bool is_gathered(std::size_t unit) { return pool_.slot(unit).unit == unit; }
  [[nodiscard]] bool is_held(std::size_t unit) { return pool_.is_held(unit); }

  /// The bytes that are allocated for gathers now, without those of `keep_all`.
  [[nodiscard]] std::size_t bytes() const {
    std::size_t sum = pool_.bytes();
    for (Class const& each : classes_) sum += each.staged ? each.staged->bytes() : 0;
    return sum;
  }

  /// Collective. Does nothing if a live unit has the buffer.
  void prefetch(std::size_t unit) {
    if (is_keeping_ || is_gathered(unit) || pool_.is_blocked(unit)) return;
    auto& slot = pool_.slot(unit);
    for (Class& each : classes_) {
      if (each.layout(unit).gathered_size() == 0) continue;
      if (!each.is_in_place()) {
        gather(each, unit, pool_.memory_for(unit, each.number));
        slot.communicated.record(stream_);
      } else if (each.group().size() > 1) {
        // A network would gather here, so ranks that differ must not pass on shared memory.
        groups_.imply_model(each.group());
        each.group().imply_all_gather(each.layout(unit).name());
      }
    }
    slot.unit = unit;
  }

  /// Collective, unless all units are kept.
  LentUnit acquire(std::size_t unit, Pass pass, StreamRef<Place> stream) {
    auto& slot = pool_.slot(unit);
    if (!is_keeping_) {
      pool_.require_unblocked(unit);
      if (pass == Pass::backward) require_same_address(unit);
      prefetch(unit);
      ++slot.holds;
      if (pass == Pass::forward) addresses_[unit] = Address::promised;
    }
    TraceSpan const span = groups_.world.trace_wait(plan_.units[unit].name(), stream);
    return lend(unit, [&](Class const& each) {
      // The engine reads it.
      stream.wait(each.is_in_place() || is_keeping_ ? written_ : slot.communicated);
      if (each.is_in_place()) return each.slices->units[unit].in_place();
      auto const& memory = each.kept.empty() ? slot.rooms[each.number].memory : each.kept[unit];
      return each.layout(unit).split(memory.data());
    });
  }

  void release(std::size_t unit, StreamRef<Place> stream) {
    if (!is_keeping_) {
      pool_.require_held(unit, "release");
      --pool_.slot(unit).holds;
    }
    order_after(stream_, stream, handed_over_);  // the next gather or write replaces the weights
  }

  /// Collective.
  LentUnit gather_into(std::size_t unit, void* flat, StreamRef<Place> stream) {
    return lend(unit, [&](Class& each) {
      void* const own =
          std::exchange(flat, advance(flat, each.layout(unit).gathered_size(), dtype_));
      for_caller(stream, [&] { gather(each, unit, own); });
      return each.layout(unit).split(own);
    });
  }

  /// Collective.
  /// @pre There is a codec, and the unit has no experts.
  void gather_codes_into(std::size_t unit, void* codes, void* scales, StreamRef<Place> stream) {
    Class& dense = classes_.front();
    for_caller(stream, [&] {
      staged(dense).gather_codes(unit, dense.slices->units[unit].trained(), codes, scales);
    });
  }

  /// Collective over `world`. Gathers every unit, until `stop_keeping`.
  void keep_all(HostChannel const& world) {
    require_at_rest("keep_gathered");
    std::vector<Buffers> kept(classes_.size());
    world.together("keep_gathered", [&] {
      for (Class const& each : classes_) {
        if (each.is_in_place() || pool_.is_roomy()) continue;
        for (UnitLayout const& unit : each.slices->kind.plan.units) {
          auto const bytes = static_cast<Index>(bytes_of(unit.gathered_size(), dtype_));
          kept[each.number].emplace_back(bytes, stream_, groups_.world.allocator());
        }
      }
    });
    bool const uses_pool =
        std::ranges::all_of(kept, [](Buffers const& own) { return own.empty(); });
    for (std::size_t unit = 0; unit < plan_.units.size(); ++unit) {
      if (!plan_.is_own[unit]) continue;
      if (uses_pool) prefetch(unit);
      for (Class& each : classes_) {
        if (!kept[each.number].empty()) gather(each, unit, kept[each.number][unit].data());
      }
    }
    written_.record(stream_);
    for (Class& each : classes_) each.kept = std::move(kept[each.number]);
    is_keeping_ = true;
  }

  /// The buffers are freed on the gather stream, which has waited for each release.
  void stop_keeping() noexcept {
    for (Class& each : classes_) each.kept.clear();
    is_keeping_ = false;
  }

  /// Runs work on the gather stream, between the earlier and the later work of the caller's.
  void for_caller(StreamRef<Place> stream, Callback<void()> work) {
    run_between(stream, stream_, handed_over_, work);
  }

  /// Collective. Frees all memory that gathers use. Each buffer is allocated again when it is
  /// needed.
  void purge() {
    require_at_rest("purge");
    // The frees are queued on that stream, behind gathers and readers.
    for_caller(groups_.world.stream(), [] {});
    pool_.free_memory();
    for (Class& each : classes_) each.staged.reset();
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
    for (Class const& each : classes_) {
      if (each.staged) each.staged->forget_copies();
    }
    order_after(stream_, stream, written_);      // gathers read what was written
    groups_.world.side_stream().wait(written_);  // reductions replace what the writer has read
    meet_peers(stream);
  }

 private:
  /// Whether the engine may have saved pointers into a unit since the weights last changed.
  enum class Address : std::uint8_t { unpromised, promised, freed };

  using Buffers = std::vector<Buffer<std::byte, Place>>;

  /// What gathers one class of tensors.
  struct Class {
    ClassSlices<Place> const* slices;
    std::size_t number;
    /// Null unless gathers are staged, and also from a purge until the next gather.
    std::unique_ptr<StagedGather<Place>> staged{};
    /// A buffer for each unit, while all are kept and the pool cannot hold them all.
    Buffers kept{};

    [[nodiscard]] bool is_in_place() const { return slices->gathers_in_place; }
    [[nodiscard]] Group<Place> const& group() const { return slices->groups.shard; }
    [[nodiscard]] UnitLayout const& layout(std::size_t unit) const {
      return slices->kind.plan.units[unit];
    }
  };

  /// `whole(Class&)` says where a class has the unit.
  template <class Whole>
  LentUnit lend(std::size_t unit, Whole const& whole) {
    LentUnit lent{&plan_.units[unit], whole(classes_.front())};
    if (classes_.size() == 1) return lent;
    lent.expert_layout = &classes_.back().layout(unit);
    lent.expert_buffers = whole(classes_.back());
    return lent;
  }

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
  StagedGather<Place>& staged(Class& each) {
    if (!each.staged) {
      each.staged = std::make_unique<StagedGather<Place>>(
          each.slices->groups.levels, each.slices->kind.plan, each.slices->kind.options, dtype_);
    }
    return *each.staged;
  }

  void meet_peers(StreamRef<Place> stream) const {
    for (Class const& each : classes_) {
      if (each.is_in_place() && each.group().size() > 1) each.group().barrier(stream);
    }
  }

  void gather(Class& each, std::size_t unit, void* memory) {
    FlatUnit<Place> const& slices = each.slices->units[unit];
    groups_.imply_model(each.group());
    if (!stages_gathers(each.slices->kind.options)) return slices.gather(memory, stream_);
    staged(each).gather(unit, slices.trained(), memory);
    slices.gather_frozen(memory, stream_);
  }

  MeshGroups<Place> const& groups_;
  StreamRef<Place> stream_;
  ShardingPlan const& plan_;
  DType dtype_;
  BufferPool<Place> pool_;
  std::vector<Class> classes_;
  std::vector<Address> addresses_;
  bool is_keeping_ = false;
  typename Place::Event written_;
  typename Place::Event handed_over_;
};

}  // namespace shardlib::detail
