#pragma once

#include <shardlib/fsdp/buffer_pool.hpp>
#include <shardlib/fsdp/flat_param_handle.hpp>
#include <shardlib/fsdp/grid.hpp>
#include <shardlib/fsdp/staged_gather.hpp>
#include <shardlib/tensor/source_status.hpp>

#include <memory>
#include <optional>
#include <span>
#include <vector>

namespace shardlib::detail {

template <class Place>
struct UnitHandles {
  FlatParamHandle<Place> trained;
  std::optional<FlatParamHandle<Place>> frozen{};
};

/// Turns slices into whole units, and keeps writers and readers of the slices apart.
///
/// A copying gather runs on the side stream, into the unit's buffer, unless that still holds it. In
/// place, the engine reads the slices themselves, and ranks meet before and after each write.
template <class Place>
class Gatherer {
 public:
  /// Collective.
  Gatherer(Grid<Place> const& grid, ShardingPlan const& plan,
           std::span<UnitHandles<Place> const> units, ShardingOptions const& options, bool in_place)
      : grid_{grid},
        group_{grid.shard},
        side_{group_.side_stream()},
        plan_{plan},
        units_{units},
        dtype_{units.front().trained.options().param_dtype},
        in_place_{in_place},
        pool_{group_, plan, plan.gathers, dtype_, "gather", !in_place} {
    if (StagedGather<Place>::is_wanted(options))
      staged_ = std::make_unique<StagedGather<Place>>(grid.levels, plan, options, dtype_);
  }

  [[nodiscard]] bool is_in_place() const { return in_place_; }
  [[nodiscard]] bool is_keeping() const { return is_keeping_; }
  [[nodiscard]] bool is_lending() const { return is_keeping_ || pool_.is_any_held(); }
  [[nodiscard]] bool is_gathered(std::size_t unit) { return pool_.slot(unit).unit == unit; }
  [[nodiscard]] bool is_held(std::size_t unit) { return pool_.is_held(unit); }

  /// Collective. Does nothing if a live unit has the buffer.
  void prefetch(std::size_t unit) {
    if (is_keeping_ || is_gathered(unit) || pool_.is_blocked(unit)) return;
    auto& slot = pool_.slot(unit);
    if (!in_place_ && plan_.gathered_size(unit) > 0) {
      gather(unit, slot.memory.data());
      slot.communicated.record(side_);
    } else if (plan_.gathered_size(unit) > 0 && group_.size() > 1) {
      // A network would gather here, so ranks that differ must not pass on shared memory.
      imply_source(group_, grid_.world, grid_.number);
      group_.imply_all_gather(plan_.layouts[unit].name());
    }
    slot.unit = unit;
  }

  /// Collective, unless all units are kept.
  Gathered acquire(std::size_t unit, StreamRef<Place> stream) {
    auto& slot = pool_.slot(unit);
    if (!is_keeping_) {
      pool_.require_unblocked(unit);
      prefetch(unit);
      ++slot.holds;
    }
    TraceSpan const span = group_.trace_wait(plan_.layouts[unit].name(), stream);
    stream.wait(in_place_ || is_keeping_ ? written_ : slot.communicated);  // the engine reads it
    if (!in_place_) return split(unit, kept_.empty() ? slot.memory.data() : kept_[unit].data());
    auto const& [trained, frozen] = units_[unit];
    return {all_slices(trained), frozen ? all_slices(*frozen) : nullptr};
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
    return split(unit, flat);
  }

  /// Collective.
  /// @pre There is a codec.
  void gather_codes_into(std::size_t unit, void* codes, void* scales, StreamRef<Place> stream) {
    for_caller(stream, [&] { staged_->gather_codes(unit, units_[unit].trained, codes, scales); });
  }

  /// Collective over `world`. Gathers every unit, until `stop_keeping`.
  void keep_all(HostChannel const& world) {
    require_at_rest("keep_gathered");
    std::vector<Buffer<std::byte, Place>> kept;
    world.together("keep_gathered", [&] {
      for (std::size_t unit = 0; !in_place_ && !pool_.is_roomy() && unit < units_.size(); ++unit) {
        auto const bytes = static_cast<Index>(bytes_of(plan_.gathered_size(unit), dtype_));
        kept.emplace_back(bytes, side_, group_.allocator());
      }
    });
    for (std::size_t unit = 0; unit < units_.size(); ++unit) {
      kept.empty() ? prefetch(unit) : gather(unit, kept[unit].data());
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
    order_after(side_, stream, handed_over_);  // the caller's earlier work may use the memory
    work();
    order_after(stream, side_, handed_over_);  // its later work reads the weights
  }

  void purge() {
    require_at_rest("purge");
    forget();
  }

  /// Collective. Afterwards no other rank reads this rank's slices.
  void begin_write(StreamRef<Place> stream) {
    require_at_rest("the shards cannot be accessed yet");
    meet_peers(stream);
  }

  /// Collective. What was gathered is stale.
  void end_write(StreamRef<Place> stream) {
    require_at_rest("the shards cannot be written yet");
    forget();
    order_after(side_, stream, written_);  // gathers read what was written
    meet_peers(stream);
  }

 private:
  void require_at_rest(std::string_view call) const {
    if (is_keeping_) throw UsageError(call, ": the units are kept gathered. End that scope first.");
    pool_.require_none_held(call);
  }

  void forget() {
    pool_.forget_contents();
    if (staged_) staged_->forget_copies();
  }

  void meet_peers(StreamRef<Place> stream) const {
    if (in_place_ && group_.size() > 1) group_.barrier(stream);
  }

  [[nodiscard]] Gathered split(std::size_t unit, void const* flat) const {
    return {flat, advance(flat, plan_.layouts[unit].size(), dtype_)};
  }

  void gather(std::size_t unit, void* flat) const {
    imply_source(group_, grid_.world, grid_.number);
    auto const& [trained, frozen] = units_[unit];
    staged_ ? staged_->gather(unit, trained, flat) : trained.gather(flat, side_);
    if (frozen) frozen->gather(advance(flat, trained.layout().size(), dtype_), side_);
  }

  [[nodiscard]] void const* all_slices(FlatParamHandle<Place> const& handle) const {
    if (group_.size() == 1) return handle.compute_slice();
    return group_.all_buffers(handle.compute_slice());
  }

  Grid<Place> const& grid_;
  Group<Place> group_;
  StreamRef<Place> side_;
  ShardingPlan const& plan_;
  std::span<UnitHandles<Place> const> units_;
  DType dtype_;
  bool in_place_;
  BufferPool<Place> pool_;
  std::unique_ptr<StagedGather<Place>> staged_;
  bool is_keeping_ = false;
  /// By unit, if they are kept and the pool cannot hold them all.
  std::vector<Buffer<std::byte, Place>> kept_;
  typename Place::Event written_;
  typename Place::Event handed_over_;
};

}  // namespace shardlib::detail
