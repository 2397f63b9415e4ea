#pragma once

#include <shardlib/comm/mesh.hpp>
#include <shardlib/fsdp/buffer_pool.hpp>
#include <shardlib/fsdp/flat_param_handle.hpp>
#include <shardlib/fsdp/ledger.hpp>

#include <span>
#include <type_traits>
#include <vector>

namespace shardlib::detail {

/// Lends the engine whole-unit gradient buffers, and adds each to the gradient shards on the side
/// stream. A round is one backward pass of every rank.
template <class Precision, class Place>
class Reducer {
 public:
  using Handle = FlatParamHandle<Precision, Place>;
  using Param = typename Precision::Param;

  /// Collective.
  Reducer(Mesh<Place> const& mesh, ShardingPlan const& plan, std::span<Handle const> handles,
          ShardingOptions const& options)
      : mesh_{mesh},
        side_{state_of(mesh.world).resources->side_stream()},
        handles_{handles},
        zeroes_buffers_{!options.overwrites_gradients},
        pool_{mesh.world, plan, plan.gradients, "gradient", true},
        ledger_{mesh.world, options.sums},
        last_round_of_(handles.size(), no_round) {
    Group<Place> const& reducing = mesh.replicate.size() == 1 ? mesh.shard : mesh.replicate;
    state_of(reducing).borrow_scratch(scratch_bytes(mesh.world, plan), side_);
  }

  /// What the largest unit's reduction takes beside its buffer, if that grows with the unit.
  static std::size_t scratch_bytes(Group<Place> const& world, ShardingPlan const& plan) {
    if (!std::is_same_v<Algorithm, Native> ||
        state_of(world).transport->native_reductions() == nullptr)
      return 0;
    return native_scratch_bytes(std::ranges::max(plan.gradients.sizes), dtype_of<Reduce>);
  }

  /// Collective.
  void begin_round(MicroBatch const& batch, StreamRef<Place> stream) {
    pool_.require_none_held("a new backward pass cannot begin");
    ledger_.add_round(batch, stream, side_);
    ++round_;
    was_announced_ = true;
    is_idle_ = batch.weight == 0;
  }

  /// Collective if it has to begin a round, of weight 1.
  Param* acquire(std::size_t unit, StreamRef<Place> stream) {
    auto& slot = pool_.slot(unit);
    if (!pool_.is_held(unit)) {
      pool_.require_unblocked(unit);
      if (last_round_of_[unit] == round_) begin_unannounced_round(unit, stream);
      stream.wait(slot.communicated);  // the buffer's last reduction reads what this overwrites
      if (zeroes_buffers_ && !is_idle_) {
        Place::zero(slot.memory.data(), pool_.memory(unit).size_bytes(), stream);
      }
      slot.unit = unit;
    }
    ++slot.holds;
    return slot.memory.data();
  }

  /// Collective when it ends the last hold.
  void finish(std::size_t unit, StreamRef<Place> stream) {
    abandon(unit, stream);
    if (pool_.is_held(unit)) return;
    if (handles_[unit].layout().size() > 0) reduce(unit);
    pool_.slot(unit).communicated.record(side_);
    last_round_of_[unit] = round_;
    ++reductions_;
  }

  /// Ends a hold without reducing.
  void abandon(std::size_t unit, StreamRef<Place> stream) {
    pool_.require_held(unit, "finish_backward");
    --pool_.slot(unit).holds;
    order_after(side_, stream, handed_over_);  // the reduction reads what the engine wrote
  }

  /// Makes the gradient shards and totals final for `stream`, which has waited for the side stream.
  void settle(StreamRef<Place> stream) {
    ledger_.settle(stream);
    for (std::size_t unit = 0; unit < handles_.size(); ++unit) {
      if (last_round_of_[unit] != no_round) continue;
      std::span<float> const stale = handles_[unit].gradient_slice();
      Place::zero(stale.data(), stale.size_bytes(), stream);
    }
  }

  /// Touches no memory: a unit's next reduction overwrites its shard.
  void clear(StreamRef<Place> stream) {
    require_none_held("the gradients cannot be cleared yet");
    order_after(side_, stream, handed_over_);  // `stream` may still be reading the old ones
    ledger_.clear();
    round_ = no_round;
    was_announced_ = false;
    std::ranges::fill(last_round_of_, no_round);
  }

  void require_none_held(std::string_view call) const { pool_.require_none_held(call); }
  [[nodiscard]] Index reductions() const { return reductions_; }
  [[nodiscard]] bool has_begun() const { return round_ != no_round; }
  [[nodiscard]] Totals const* totals() const { return ledger_.totals(); }

 private:
  using Algorithm = std::conditional_t<std::is_void_v<typename Precision::Algorithm>,
                                       DefaultAlgorithm<Place>, typename Precision::Algorithm>;
  using Reduce = typename Precision::Reduce;

  static constexpr Index no_round = 0;

  void begin_unannounced_round(std::size_t unit, StreamRef<Place> stream) {
    if (was_announced_ && !is_idle_) {
      throw UsageError("unit ", quote(handles_[unit].layout().name()),
                       " has already been reduced in this backward pass. Call begin_backward_pass "
                       "for each micro-batch, and sum all uses of a unit under one acquire.");
    }
    begin_round({}, stream);
    was_announced_ = false;
  }

  void reduce(std::size_t unit) {
    Handle const& handle = handles_[unit];
    ReduceOptions const options{.accumulate = last_round_of_[unit] != no_round,
                                .weights = ledger_.factors(),
                                .label = handle.layout().name()};
    if (mesh_.replicate.size() == 1) {
      mesh_.shard.template reduce_scatter<Algorithm, Reduce>(
          pool_.memory(unit), handle.gradient_slice(), options, side_);
    } else {
      mesh_.replicate.template all_reduce<Algorithm, Reduce>(
          pool_.memory(unit), handle.gradient_slice(), options, side_);
    }
  }

  Mesh<Place> mesh_;
  StreamRef<Place> side_;
  std::span<Handle const> handles_;
  bool zeroes_buffers_;
  BufferPool<Param, Place> pool_;
  Ledger<Place> ledger_;
  /// Rounds are numbered from 1 each time the gradients are cleared.
  Index round_ = no_round;
  std::vector<Index> last_round_of_;
  Index reductions_ = 0;
  bool was_announced_ = false;
  bool is_idle_ = false;
  typename Place::Event handed_over_;
};

}  // namespace shardlib::detail
