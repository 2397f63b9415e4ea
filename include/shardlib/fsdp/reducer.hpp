#pragma once

#include <shardlib/fsdp/gatherer.hpp>
#include <shardlib/fsdp/gradient_path.hpp>
#include <shardlib/fsdp/model_places.hpp>
#include <shardlib/fsdp/pass_check.hpp>
#include <shardlib/fsdp/usage.hpp>

#include <algorithm>
#include <memory>
#include <span>
#include <vector>

// Note [Rounds]
// A round is one backward pass of every rank, so on W ranks it holds W micro-batches. A step has
// any number of rounds. Each begins by entering this rank's weight and loss in the ledger.
//
// `begin_backward_pass` announces a round. Without that call one is inferred, with a weight of 1,
// when the engine acquires gradients that the current round cannot take: because there is no round,
// because it is closed, or because it has had that unit already. `PassCheck` refuses the step where
// such a guess is in doubt.
//
// The current round is in one of these phases:
//
// - None: the gradients have been cleared, and no round has begun.
// - Reducing: ranks have exchanged their weights, and each finished unit is reduced at once.
// - Summing: each finished unit is weighted and added to a whole fp32 sum on this rank. That is so
//   under `no_sync`, when the ledger holds the weights back too. It is also so in the first round
//   after that, which exchanges all of the weights, and reduces each unit's sum once it has added
//   its own gradient.
// - Closed: the shards were accessed in a summing round, so the sums had to be reduced early.
//   More gradients begin another round.
//
// Clearing touches no memory. A unit's first reduction in a step overwrites its gradient slice, and
// the slice of a unit that has had none is zeroed when the shards are accessed.

namespace shardlib::detail {

/// Lends the engine whole-unit gradient buffers, and adds each to the gradient slices on the side
/// stream. See Note [Rounds].
template <class Place>
class Reducer {
 public:
  /// Collective.
  Reducer(ShardGroups<Place> const& groups, MeshRoles const& roles, MeshShape const& mesh,
          ShardingPlan const& plan, std::span<FlatUnit<Place> const> units,
          Policies<Place> const& policies, ShardingOptions const& options, SourceStatus& status)
      : status_{status},
        plan_{plan},
        check_{plan.units},
        world_{groups.world},
        reducing_{groups.reducing()},
        side_{groups.world.side_stream()},
        dtype_{policies.param},
        zeroes_buffers_{!options.overwrites_gradients},
        pool_{reducing_, plan, plan.gradients, dtype_, "gradient", true},
        ledger_{groups.data, mesh, options.gives_sums},
        usage_{groups.world, plan, status},
        path_{groups, plan, policies, options} {
    for (FlatUnit<Place> const& unit : units) units_.push_back({&unit.trained()});
    if (roles.model.size() > 1)
      places_ = std::make_unique<ModelPlaces<Place>>(world_, roles, plan, units, policies, status);
  }

  void note_forward(std::size_t unit) { check_.note_forward(unit); }

  [[nodiscard]] bool syncs() const { return syncs_; }
  /// Says whether the rounds that begin from now on send their gradients. Returns what it was.
  bool set_syncs(bool syncs) { return std::exchange(syncs_, syncs); }

  /// Collective.
  void begin_round(MicroBatch const& batch, StreamRef<Place> stream) {
    begin_pass(batch, std::nullopt, stream);
    RankStatus& rank = RankStatus::of(world_.lineage());
    rank.announced_weight = rank.latest_weight = batch.weight;
    ++rank.announcements;
  }

  /// Collective if it has to begin a round, of weight 1.
  void* acquire(std::size_t unit, StreamRef<Place> stream) {
    auto& slot = pool_.slot(unit);
    if (!pool_.is_held(unit)) {
      pool_.require_unblocked(unit);
      if (!is_open() || units_[unit].is_finished) infer_round(unit, stream);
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
    FlatLayout::Entry const& entry = plan_.units[unit].trained_entry(tensor);
    usage_.pass_over(unit, static_cast<std::size_t>(&entry - layout(unit).entries().data()));
  }

  /// Collective when it ends the last hold.
  void finish(std::size_t unit, StreamRef<Place> stream) {
    bool const is_last_hold = pool_.is_held(unit) && pool_.slot(unit).holds == 1;
    if (is_last_hold && factor_ != 0) zero_what_sits_out(unit, stream);
    end_hold(unit, stream);
    if (pool_.is_held(unit)) return;
    FloatArray const gradient{pool_.slot(unit).memory.data(), dtype_};
    if (places_) places_->finish_unit(unit, gradient.data, factor_ != 0);
    if (phase_ == Phase::summing) {
      add_to_sum(units_[unit], gradient, factor_);
    } else {
      reduce(units_[unit], gradient);
    }
    pool_.slot(unit).communicated.record(side_);
    usage_.end_backward(unit, factor_ != 0);
    check_.finish(unit);
    status_.may_be_scaled |= RankStatus::of(world_.lineage()).lent_scales > 0;
    units_[unit].is_finished = true;
    ++version_;
  }

  /// `finish`, into a slice of the caller's.
  void finish_into(std::size_t unit, void* slice, bool adds, StreamRef<Place> stream) {
    pool_.require_held(unit, "finish_backward_into");
    units_[unit].outside_slice = slice;
    units_[unit].has_gradient = adds;
    finish(unit, stream);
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
    if (ledger_.holds_back()) open_round({.weight = 0}, Start::announced, true, stream);
    if (phase_ == Phase::summing) phase_ = Phase::closed;
    reduce_sums_left();
    for (UnitState& unit : units_) {
      if (!unit.has_gradient && !status_.has_outside_gradients) unit.flat->zero_gradient(side_);
    }
    if (places_) places_->complete(ledger_.totals());
    usage_.publish(side_);
    completed_version_ = version_;
    return true;
  }

  /// Makes the totals final for `stream`, which has waited for the side stream.
  void settle(StreamRef<Place> stream) { ledger_.settle(stream); }

  /// Forgets the gradients. A unit's next reduction overwrites its slice.
  void clear(StreamRef<Place> stream) {
    pool_.require_none_held("the gradients cannot be cleared yet");
    order_after(side_, stream, handed_over_);  // `stream` may still be reading the old ones
    ledger_.clear();
    usage_.clear();
    check_.clear();
    status_.forget_gradients();
    ++version_;
    if (has_begun()) RankStatus::of(world_.lineage()).announced_weight = 0;
    phase_ = Phase::none;
    rounds_ = 0;
    for (UnitState& unit : units_) unit = {.flat = unit.flat, .sum = unit.sum};
  }

  void set_frozen(std::size_t tensor, bool is_frozen) {
    usage_.set_frozen(tensor, is_frozen);
    ++version_;
  }

  [[nodiscard]] bool is_lending() const { return pool_.is_any_held(); }
  /// Whether the engine has acquired this unit's gradients in the current round.
  [[nodiscard]] bool has_lent(std::size_t unit) {
    return pool_.is_held(unit) || units_[unit].is_finished;
  }
  /// It changes whenever the gradients may have.
  [[nodiscard]] Index version() const { return version_; }
  [[nodiscard]] bool has_begun() const { return phase_ != Phase::none; }
  [[nodiscard]] Ledger<Place> const& ledger() const { return ledger_; }
  [[nodiscard]] Usage<Place> const& usage() const { return usage_; }
  /// The bytes that `no_sync` has added.
  [[nodiscard]] std::size_t sum_bytes() const { return sums_.bytes() + path_.widened_bytes(); }

 private:
  /// See Note [Rounds].
  enum class Phase : std::uint8_t { none, reducing, summing, closed };
  enum class Start : std::uint8_t { announced, inferred };

  struct UnitState {
    FlatParam<Place> const* flat;
    /// Its whole fp32 sum, once `no_sync` has been used.
    float* sum = nullptr;
    /// Where its reduction goes, once the gradient shards have been freed.
    void* outside_slice = nullptr;
    /// The current round has had its backward.
    bool is_finished = false;
    /// Its gradient slice holds something of this step.
    bool has_gradient = false;
    /// Its whole sum holds something that has not been reduced.
    bool has_sum = false;
  };

  /// Whether the current round can take more units.
  [[nodiscard]] bool is_open() const {
    return phase_ == Phase::reducing || phase_ == Phase::summing;
  }

  [[nodiscard]] FlatLayout const& layout(std::size_t unit) const {
    return units_[unit].flat->layout();
  }

  void await(typename Place::Event const& reduced, std::string_view unit,
             StreamRef<Place> stream) const {
    TraceSpan const span = reducing_.trace_wait(unit, stream);
    stream.wait(reduced);  // the buffer's last reduction reads what the engine will overwrite
  }

  /// `inferred_from` is the unit whose backward begins the round, unless the engine announced it.
  void begin_pass(MicroBatch const& batch, std::optional<std::size_t> inferred_from,
                  StreamRef<Place> stream) {
    bool const is_guessed = is_open() && start_ == Start::inferred;
    pool_.require_none_held("a new backward pass cannot begin");
    status_.require_sound();
    status_.require_unspent();
    if (rounds_ == 1 && check_.is_void()) clear(stream);  // only its weight was entered

    open_round(batch, inferred_from ? Start::inferred : Start::announced, syncs_, stream);
    if (places_) places_->begin_pass(batch, rounds_ == 1);
    status_.begin_pass();
    check_.begin_round(is_guessed ? inferred_from : std::nullopt);
  }

  void open_round(MicroBatch const& batch, Start start, bool syncs, StreamRef<Place> stream) {
    if (!syncs && sums_.size() == 0) allocate_sums();
    if (!ledger_.holds_back()) reduce_sums_left();
    Phase const phase = syncs && !ledger_.holds_back() ? Phase::reducing : Phase::summing;
    if (syncs) imply_source(world_, world_, status_.number);
    ledger_.add(batch, start == Start::inferred, syncs, stream, side_);
    phase_ = phase;
    start_ = start;
    factor_ = ledger_.factor_of(batch);
    for (UnitState& unit : units_) unit.is_finished = false;
    ++rounds_;
    ++version_;
  }

  void infer_round(std::size_t unit, StreamRef<Place> stream) {
    if (has_begun() && start_ == Start::announced && factor_ != 0) {
      throw UsageError("unit ", quote(layout(unit).name()),
                       " has already been reduced in this backward pass. Call begin_backward_pass "
                       "for each micro-batch, and sum all uses of a unit under one acquire.");
    }
    begin_pass({}, unit, stream);
  }

  /// Zeroes the gradients of tensors that are unused or frozen for now, so that whatever the engine
  /// has left there does not join other micro-batches' gradients.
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
    for (UnitState const& unit : units_) count += unit.flat->layout().size();
    reducing_.require_memory("no_sync", bytes_of(count, DType::float32));
    sums_ = reducing_.template allocate_symmetric<float>(count);
    float* next = sums_.data();
    for (UnitState& unit : units_)
      unit.sum = std::exchange(next, next + unit.flat->layout().size());
  }

  /// In a round that syncs, the sum becomes this rank's mean, and travels as any gradient does.
  void add_to_sum(UnitState& unit, FloatArray gradient, float factor) {
    bool const syncs = !ledger_.holds_back();
    float const divisor = syncs && ledger_.own_factor() != 0 ? ledger_.own_factor() : 1;
    Loops<Place>::for_each_pack(side_, unit.flat->layout().size(),
                                AddWeighted{unit.sum, unit.has_sum, gradient, factor, divisor});
    unit.has_sum = !syncs;
    if (syncs) reduce(unit, {unit.sum});
  }

  /// Reduces the `no_sync` sums of units that the last pass skipped, so that they are not lost.
  void reduce_sums_left() {
    for (UnitState& unit : units_) {
      if (unit.has_sum) add_to_sum(unit, {}, 0);
    }
  }

  void reduce(UnitState& unit, FloatArray whole) {
    if (unit.flat->layout().size() > 0) {
      imply_source(world_, world_, status_.number);
      void* const slice =
          status_.has_outside_gradients ? unit.outside_slice : unit.flat->gradient_slice();
      path_.reduce(static_cast<std::size_t>(&unit - units_.data()), whole, *unit.flat, slice,
                   ledger_, unit.has_gradient);
    }
    unit.has_gradient = true;
  }

  SourceStatus& status_;
  ShardingPlan const& plan_;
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
  /// Null unless the mesh has more than its data axes.
  std::unique_ptr<ModelPlaces<Place>> places_;
  std::vector<UnitState> units_;
  Buffer<float, Place> sums_;
  bool syncs_ = true;
  Index version_ = 0;
  Index completed_version_ = 0;

  /// How many rounds have begun since the gradients were cleared.
  Index rounds_ = 0;

  // The current round.
  Phase phase_ = Phase::none;
  Start start_ = Start::inferred;
  /// What this rank's gradients are multiplied by. It is 0 if the rank has no data.
  float factor_ = 1;

  typename Place::Event handed_over_;
};

}  // namespace shardlib::detail
