#pragma once

#include <shardlib/fsdp/gatherer.hpp>
#include <shardlib/fsdp/gradient_path.hpp>
#include <shardlib/fsdp/pass_check.hpp>
#include <shardlib/fsdp/usage.hpp>

#include <algorithm>
#include <span>
#include <vector>

namespace shardlib::detail {

/// Lends the engine whole-unit gradient buffers, and adds each to the gradient shards on the side
/// stream. A round is one backward pass of every rank.
///
/// A round that does not sync adds its gradients to whole fp32 sums instead. The next round that
/// does adds its own, and reduces the sums.
template <class Place>
class Reducer {
 public:
  /// Collective.
  Reducer(Grid<Place> const& grid, MeshShape const& seating, ShardingPlan const& plan,
          std::span<UnitHandles<Place> const> units, Policies<Place> const& policies,
          ShardingOptions const& options, SourceStatus& status)
      : status_{status},
        check_{plan.layouts},
        world_{grid.world},
        reducing_{grid.reducing()},
        side_{grid.world.side_stream()},
        dtype_{policies.param},
        zeroes_buffers_{!options.overwrites_gradients},
        pool_{reducing_, plan, plan.gradients, dtype_, "gradient", true},
        ledger_{grid.world, seating, options.gives_sums},
        usage_{grid.world, plan},
        path_{grid, plan, policies, options} {
    std::size_t tensor = 0;
    for (UnitHandles<Place> const& unit : units) {
      units_.push_back({&unit.trained});
      for (FlatLayout::Entry const& entry : unit.trained.layout().entries())
        usage_.share(tensor++, status.tensors[&entry.info]);
    }
  }

  void note_forward(std::size_t unit) { check_.note_forward(unit); }

  /// For the rounds that begin from now on. Returns what it was.
  bool set_syncs(bool syncs) { return std::exchange(syncs_, syncs); }

  /// Collective.
  void begin_round(MicroBatch const& batch, StreamRef<Place> stream) {
    begin_pass(batch, std::nullopt, stream);
    was_announced_ = true;
    world_.lineage().family().announced_weight = batch.weight;
  }

  /// Collective if it has to begin a round, of weight 1.
  void* acquire(std::size_t unit, StreamRef<Place> stream) {
    auto& slot = pool_.slot(unit);
    if (!pool_.is_held(unit)) {
      pool_.require_unblocked(unit);
      if (units_[unit].last_round == round_ || is_closed_) begin_unannounced_round(unit, stream);
      await(slot.communicated, layout(unit).name(), stream);

      if (zeroes_buffers_ && factor_ != 0) {
        Place::zero(slot.memory.data(), bytes_of(layout(unit).size(), dtype_), stream);
      }
      slot.unit = unit;
    }
    ++slot.holds;
    return slot.memory.data();
  }

  void mark_unused(std::size_t unit, TensorId tensor) {
    pool_.require_held(unit, "mark_unused");
    FlatLayout::Entry const& entry = layout(unit)[tensor];
    usage_.pass_over(unit, static_cast<std::size_t>(&entry - layout(unit).entries().data()));
  }

  /// Collective when it ends the last hold.
  void finish(std::size_t unit, StreamRef<Place> stream) {
    if (is_last_hold(unit) && factor_ != 0) zero_what_sits_out(unit, stream);
    end_hold(unit, stream);
    if (pool_.is_held(unit)) return;
    FloatArray const gradient{pool_.slot(unit).memory.data(), dtype_};
    uses_sums_ ? add_to_sum(units_[unit], gradient, factor_) : reduce(units_[unit], gradient);
    pool_.slot(unit).communicated.record(side_);
    usage_.end_backward(unit, factor_ != 0);
    check_.finish(unit);
    status_.may_be_scaled |= world_.lineage().family().lent_scales > 0;
    units_[unit].last_round = round_;
    ++version_;
  }

  /// Ends a hold without reducing.
  void abandon(std::size_t unit, StreamRef<Place> stream) {
    end_hold(unit, stream);
    if (pool_.is_held(unit)) return;
    usage_.end_backward(unit, false);
    check_.abandon(unit);
  }

  /// Collective. Queues all that the gradient shards still lack on the side stream, and returns
  /// whether anything has happened since it last did.
  bool complete(StreamRef<Place> stream) {
    pool_.require_none_held("the shards cannot be accessed yet");
    check_.require_sound();
    if (!has_begun() || completed_version_ == version_) return false;
    if (ledger_.holds_back()) open_round({.weight = 0}, false, true, stream);
    is_closed_ = uses_sums_;
    reduce_sums_left();
    for (UnitState& unit : units_) {
      if (unit.has_gradient) continue;
      // Perhaps pinned, so it is zeroed by a kernel, as floats whatever its dtype.
      auto const bytes =
          bytes_of(unit.handle->layout().slice_size(), unit.handle->options().gradient_dtype);
      Loops<Place>::for_each_pack(
          side_, static_cast<Index>(bytes / sizeof(float)),
          AddWeighted{static_cast<float*>(unit.handle->gradient_slice()), false, {}, 0, 1});
    }
    usage_.publish(side_);
    completed_version_ = version_;
    return true;
  }

  /// Makes the totals final for `stream`, which has waited for the side stream.
  void settle(StreamRef<Place> stream) { ledger_.settle(stream); }

  /// Touches no memory: a unit's next reduction overwrites its shard.
  void clear(StreamRef<Place> stream) {
    pool_.require_none_held("the gradients cannot be cleared yet");
    order_after(side_, stream, handed_over_);  // `stream` may still be reading the old ones
    ledger_.clear();
    usage_.clear();
    check_.clear();
    status_.forget_gradients();
    ++version_;
    if (has_begun()) world_.lineage().family().announced_weight = 0;
    round_ = no_round;
    was_announced_ = uses_sums_ = is_closed_ = false;
    for (UnitState& unit : units_) {
      unit.last_round = no_round;
      unit.has_gradient = unit.has_sum = false;
    }
  }

  void set_frozen(std::size_t tensor, bool is_frozen) {
    usage_.set_frozen(tensor, is_frozen);
    ++version_;
  }

  [[nodiscard]] bool is_last_hold(std::size_t unit) {
    return pool_.is_held(unit) && pool_.slot(unit).holds == 1;
  }
  [[nodiscard]] bool is_lending() const { return pool_.is_any_held(); }
  /// In this round.
  [[nodiscard]] bool has_lent(std::size_t unit) {
    return pool_.is_held(unit) || (has_begun() && units_[unit].last_round == round_);
  }
  [[nodiscard]] Index version() const { return version_; }
  [[nodiscard]] bool has_begun() const { return round_ != no_round; }
  [[nodiscard]] Ledger<Place> const& ledger() const { return ledger_; }
  [[nodiscard]] Usage<Place> const& usage() const { return usage_; }
  [[nodiscard]] std::size_t sum_bytes() const { return sums_.bytes() + path_.widened_bytes(); }

 private:
  static constexpr Index no_round = 0;

  struct UnitState {
    FlatParamHandle<Place> const* handle;
    Index last_round = no_round;
    /// Whether its shard, and its whole sum, hold anything of this step.
    bool has_gradient = false;
    bool has_sum = false;
    float* sum = nullptr;
  };

  [[nodiscard]] FlatLayout const& layout(std::size_t unit) const {
    return units_[unit].handle->layout();
  }

  void await(typename Place::Event const& reduced, std::string_view unit,
             StreamRef<Place> stream) const {
    TraceSpan const span = reducing_.trace_wait(unit, stream);
    stream.wait(reduced);  // the buffer's last reduction reads what the engine will overwrite
  }

  /// `unannounced` is the unit whose backward begins it, if the engine has not.
  void begin_pass(MicroBatch const& batch, std::optional<std::size_t> unannounced,
                  StreamRef<Place> stream) {
    bool const is_guessed = has_begun() && !was_announced_ && !is_closed_;
    pool_.require_none_held("a new backward pass cannot begin");
    status_.require_sound();
    status_.require_unspent();
    if (round_ == 1 && check_.is_void()) clear(stream);  // only its weight was entered

    open_round(batch, unannounced.has_value(), syncs_, stream);
    status_.begin_pass();
    check_.begin_round(is_guessed ? unannounced : std::nullopt);
  }

  void open_round(MicroBatch const& batch, bool is_assumed, bool syncs, StreamRef<Place> stream) {
    if (!syncs && sums_.size() == 0) allocate_sums();
    if (!ledger_.holds_back()) reduce_sums_left();
    bool const uses_sums = !syncs || ledger_.holds_back();
    if (syncs) imply_source(world_, world_, status_.number);
    ledger_.add(batch, is_assumed, syncs, stream, side_);
    uses_sums_ = uses_sums;
    factor_ = ledger_.factor_of(batch);
    is_closed_ = false;
    ++round_;
    ++version_;
  }

  void begin_unannounced_round(std::size_t unit, StreamRef<Place> stream) {
    if (was_announced_ && factor_ != 0) {
      throw UsageError("unit ", quote(layout(unit).name()),
                       " has already been reduced in this backward pass. Call begin_backward_pass "
                       "for each micro-batch, and sum all uses of a unit under one acquire.");
    }
    begin_pass({}, unit, stream);
    was_announced_ = false;
  }

  /// Whatever the engine has left there must not join other micro-batches' gradients.
  void zero_what_sits_out(std::size_t unit, StreamRef<Place> stream) {
    for (std::size_t i = 0; FlatLayout::Entry const& entry : layout(unit).entries()) {
      if (!usage_.sits_out(unit, i++)) continue;
      Place::zero(advance(pool_.slot(unit).memory.data(), entry.range.begin, dtype_),
                  bytes_of(entry.range.size(), dtype_), stream);
    }
  }

  void end_hold(std::size_t unit, StreamRef<Place> stream) {
    pool_.require_held(unit, "finish_backward");
    --pool_.slot(unit).holds;
    order_after(side_, stream, handed_over_);  // the reduction reads what the engine wrote
  }

  void allocate_sums() {
    Index count = 0;
    for (UnitState const& unit : units_) count += unit.handle->layout().size();
    reducing_.require_memory("no_sync", bytes_of(count, DType::float32));
    sums_ = reducing_.template allocate_symmetric<float>(count);
    float* next = sums_.data();
    for (UnitState& unit : units_)
      unit.sum = std::exchange(next, next + unit.handle->layout().size());
  }

  /// In a round that syncs, the sum becomes this rank's mean, and travels as any gradient does.
  void add_to_sum(UnitState& unit, FloatArray gradient, float factor) {
    bool const syncs = !ledger_.holds_back();
    float const divisor = syncs && ledger_.own_factor() != 0 ? ledger_.own_factor() : 1;
    Loops<Place>::for_each_pack(side_, unit.handle->layout().size(),
                                AddWeighted{unit.sum, unit.has_sum, gradient, factor, divisor});
    unit.has_sum = !syncs;
    if (syncs) reduce(unit, {unit.sum});
  }

  /// Those of the units that the round which synced did not visit.
  void reduce_sums_left() {
    for (UnitState& unit : units_) {
      if (unit.has_sum) add_to_sum(unit, {}, 0);
    }
  }

  void reduce(UnitState& unit, FloatArray whole) {
    if (unit.handle->layout().size() > 0) {
      imply_source(world_, world_, status_.number);
      path_.reduce(static_cast<std::size_t>(&unit - units_.data()), whole, *unit.handle, ledger_,
                   unit.has_gradient);
    }
    unit.has_gradient = true;
  }

  SourceStatus& status_;
  PassCheck check_;
  Group<Place> world_;
  Group<Place> reducing_;
  StreamRef<Place> side_;
  DType dtype_;
  bool zeroes_buffers_;
  BufferPool<Place> pool_;
  Ledger<Place> ledger_;
  Usage<Place> usage_;
  GradientPath<Place> path_;
  std::vector<UnitState> units_;
  Buffer<float, Place> sums_;
  bool syncs_ = true;
  Index version_ = 0;
  Index completed_version_ = 0;

  // Of the current round. Rounds are numbered from 1 each time the gradients are cleared.
  Index round_ = no_round;
  float factor_ = 1;
  bool was_announced_ = false;
  bool uses_sums_ = false;
  /// Its sums have been reduced, so it can take no more units.
  bool is_closed_ = false;

  typename Place::Event handed_over_;
};

}  // namespace shardlib::detail
