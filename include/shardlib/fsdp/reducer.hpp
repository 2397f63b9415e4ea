#pragma once

#include <shardlib/fsdp/buffer_pool.hpp>
#include <shardlib/fsdp/class_gradients.hpp>
#include <shardlib/fsdp/lent_unit.hpp>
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
// In a pipeline a round is the backward pass of one stage, among the ranks that have it. A rank
// with several stages meets each micro-batch in several rounds, and only its last stage's enter the
// totals.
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
  Reducer(MeshGroups<Place> const& groups, MeshRoles const& roles,
          std::span<TensorClass const> planned, std::span<ClassSlices<Place> const> slices,
          Policies<Place> const& policies, SourceStatus& status)
      : status_{status},
        plan_{planned.front().plan},
        check_{plan_.units},
        groups_{groups},
        side_{groups.world.side_stream()},
        dtype_{policies.param},
        zeroes_buffers_{!planned.front().options.overwrites_gradients},
        pool_{plan_, plan_.gradients, "gradient"},
        ledger_{groups.data, planned.front().mesh, planned.front().options.gives_sums},
        usage_{groups.world, planned, status},
        is_finished_(plan_.units.size()) {
    for (ClassSlices<Place> const& each : slices) {
      pool_.add_class(each.groups.reducing(), each.kind.plan.gradients,
                      bytes_of(each.kind.sources, dtype_));
      classes_.emplace_back(groups, each, ledger_, policies, status);
    }
    if (roles.model.size() > 1 || plan_.stages.count > 1)
      places_ = std::make_unique<ModelPlaces<Place>>(groups, roles, slices, policies, status);
  }

  Reducer(Reducer const&) = delete;
  Reducer& operator=(Reducer const&) = delete;
  ~Reducer() { set_serving_only(false); }

  void note_forward(std::size_t unit) { check_.note_forward(unit); }

  [[nodiscard]] bool syncs() const { return syncs_; }
  /// Says whether the rounds that begin from now on send their gradients. Returns what it was.
  bool set_syncs(bool syncs) { return std::exchange(syncs_, syncs); }

  /// Collective.
  /// @pre The rank has that stage.
  void begin_round(int stage, MicroBatch const& batch, StreamRef<Place> stream) {
    if (batch.loss != nullptr && stage != plan_.stages.count - 1) {
      throw UsageError("stage ", stage, " has given a loss, but the step reports that of stage ",
                       plan_.stages.count - 1, ". Give the others only the weight.");
    }
    begin_pass(stage, batch, std::nullopt, stream);
    RankStatus& rank = RankStatus::of(groups_.world.lineage());
    rank.announced_weight = rank.latest_weight = batch.weight;
    ++rank.announcements;
  }

  /// The stage of a pass that names none.
  [[nodiscard]] int only_stage() const {
    if (plan_.stages.last() == plan_.stages.place) return plan_.stages.place;
    throw UsageError("this rank has several of the model's ", plan_.stages.count,
                     " stages, so a micro-batch would count once for each. Give "
                     "begin_backward_pass and idle the stage that each pass is of.");
  }

  /// Collective if it has to begin a round, of weight 1.
  LentUnit acquire(std::size_t unit, StreamRef<Place> stream) {
    auto& slot = pool_.slot(unit);
    if (!pool_.is_held(unit)) {
      pool_.require_unblocked(unit);
      if (!is_open() || is_finished_[unit]) infer_round(unit, stream);
      await(slot.communicated, plan_.units[unit].name(), stream);
      for (std::size_t i = 0; zeroes_buffers_ && i < classes_.size(); ++i) {
        Index const count = classes_[i].sources() * classes_[i].layout(unit).size();
        if (factor_of(i) != 0) Place::zero(buffer(unit, i).data, bytes_of(count, dtype_), stream);
      }
      slot.unit = unit;
    }
    ++slot.holds;
    return lent(unit);
  }

  void mark_unused(std::size_t unit, TensorId tensor) {
    pool_.require_held(unit, "mark_unused");
    usage_.pass_over(lent(unit).entry_of(tensor, false).id);
  }

  /// Collective when it ends the last hold.
  void finish(std::size_t unit, StreamRef<Place> stream) {
    if (pool_.is_held(unit) && pool_.slot(unit).holds == 1) zero_what_sits_out(unit, stream);
    end_hold(unit, stream);
    if (pool_.is_held(unit)) return;
    for (std::size_t i = 0; i < classes_.size(); ++i) {
      if (places_) places_->finish_unit(i, unit, buffer(unit, i).data, factor_of(i) != 0);
      if (phase_ == Phase::summing) {
        classes_[i].add_to_sum(unit, buffer(unit, i), factor_of(i));
      } else {
        classes_[i].reduce(unit, buffer(unit, i), stage_);
      }
      usage_.end_backward(classes_[i].layout(unit), stage_, factor_of(i) != 0);
    }
    pool_.slot(unit).communicated.record(side_);
    check_.finish(unit);
    status_.may_be_scaled |= RankStatus::of(groups_.world.lineage()).lent_scales > 0;
    is_finished_[unit] = true;
    ++version_;
  }

  /// `finish`, into a slice of the caller's.
  /// @pre There is one class.
  void finish_into(std::size_t unit, void* slice, bool adds, StreamRef<Place> stream) {
    pool_.require_held(unit, "finish_backward_into");
    classes_.front().redirect(unit, slice, adds);
    finish(unit, stream);
  }

  /// Ends a hold without reducing.
  void abandon(std::size_t unit, StreamRef<Place> stream) {
    end_hold(unit, stream);
    if (pool_.is_held(unit)) return;
    for (ClassGradients<Place> const& each : classes_)
      usage_.end_backward(each.layout(unit), stage_, false);
    check_.abandon(unit);
  }

  /// Collective. Queues all that the gradient shards still lack on the side stream, and returns
  /// whether anything has happened since it last did.
  bool complete(StreamRef<Place> stream) {
    pool_.require_none_held("the shards cannot be accessed yet");
    check_.require_sound();
    if (places_) places_->begin_access(has_begun());
    if (!has_begun() || completed_version_ == version_) return false;
    if (ledger_.holds_back()) open_round({.weight = 0}, Start::announced, true, stream);
    if (phase_ == Phase::summing) phase_ = Phase::closed;
    reduce_sums_left();
    for (ClassGradients<Place>& each : classes_) each.complete();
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
    if (has_begun()) RankStatus::of(groups_.world.lineage()).announced_weight = 0;
    set_serving_only(false);
    phase_ = Phase::none;
    rounds_ = 0;
    std::fill(is_finished_.begin(), is_finished_.end(), false);
    for (ClassGradients<Place>& each : classes_) each.clear();
  }

  void set_frozen(TensorId tensor, bool is_frozen) {
    usage_.set_frozen(tensor, is_frozen);
    ++version_;
  }

  [[nodiscard]] bool is_lending() const { return pool_.is_any_held(); }
  /// Whether the engine has acquired this unit's gradients in the current round.
  [[nodiscard]] bool has_lent(std::size_t unit) {
    return pool_.is_held(unit) || is_finished_[unit];
  }
  /// It changes whenever the gradients may have.
  [[nodiscard]] Index version() const { return version_; }
  [[nodiscard]] bool has_begun() const { return phase_ != Phase::none; }
  [[nodiscard]] Ledger<Place> const& ledger() const { return ledger_; }
  [[nodiscard]] Usage<Place> const& usage() const { return usage_; }
  /// The bytes that `no_sync` has added.
  [[nodiscard]] std::size_t sum_bytes() const {
    std::size_t sum = 0;
    for (ClassGradients<Place> const& each : classes_) sum += each.sum_bytes();
    return sum;
  }

 private:
  /// See Note [Rounds].
  enum class Phase : std::uint8_t { none, reducing, summing, closed };
  enum class Start : std::uint8_t { announced, inferred };

  /// Whether the current round can take more units.
  [[nodiscard]] bool is_open() const {
    return phase_ == Phase::reducing || phase_ == Phase::summing;
  }

  /// What this round's gradients of a class are multiplied by. They are not read if that is 0.
  [[nodiscard]] float factor_of(std::size_t of_class) const {
    return classes_[of_class].is_of_experts() ? 1 : factor_;
  }

  void set_serving_only(bool is_so) const {
    if (classes_.size() > 1) RankStatus::of(groups_.world.lineage()).is_serving_only = is_so;
  }

  [[nodiscard]] FloatArray buffer(std::size_t unit, std::size_t of_class) {
    return {pool_.memory_for(unit, of_class), dtype_};
  }

  [[nodiscard]] LentUnit lent(std::size_t unit) {
    LentUnit whole{
        .layout = &plan_.units[unit], .buffers = {buffer(unit, 0).data}, .stage = stage_};
    if (classes_.size() == 1) return whole;
    whole.expert_layout = &classes_.back().unit_layout(unit);
    whole.expert_buffers = {buffer(unit, 1).data};
    whole.sources = classes_.back().sources();
    return whole;
  }

  void await(typename Place::Event const& reduced, std::string_view unit,
             StreamRef<Place> stream) const {
    TraceSpan const span = groups_.world.trace_wait(unit, stream);
    stream.wait(reduced);  // the buffer's last reduction reads what the engine will overwrite
  }

  /// `inferred_from` is the unit whose backward begins the round, unless the engine announced it.
  void begin_pass(int stage, MicroBatch const& batch, std::optional<std::size_t> inferred_from,
                  StreamRef<Place> stream) {
    bool const is_guessed = is_open() && start_ == Start::inferred;
    pool_.require_none_held("a new backward pass cannot begin");
    status_.require_sound();
    status_.require_unspent();
    if (rounds_ == 1 && check_.is_void()) clear(stream);  // only its weight was entered

    stage_ = stage;
    open_round(batch, inferred_from ? Start::inferred : Start::announced, syncs_, stream);
    if (places_) places_->begin_pass(stage, batch, rounds_ == 1);
    if (plan_.stages.places > 1) usage_.reach_all();
    status_.begin_pass();
    check_.begin_round(is_guessed ? inferred_from : std::nullopt);
  }

  void open_round(MicroBatch const& batch, Start start, bool syncs, StreamRef<Place> stream) {
    for (ClassGradients<Place>& each : classes_) {
      if (!syncs) each.prepare_sums();
    }
    if (!ledger_.holds_back()) reduce_sums_left();
    Phase const phase = syncs && !ledger_.holds_back() ? Phase::reducing : Phase::summing;
    if (syncs) groups_.imply_model(groups_.stage);
    ledger_.add(batch, start == Start::inferred, syncs, stream, side_,
                stage_ != plan_.stages.last());
    phase_ = phase;
    start_ = start;
    factor_ = ledger_.factor_of(batch);
    set_serving_only(factor_ == 0);
    std::fill(is_finished_.begin(), is_finished_.end(), false);
    ++rounds_;
    ++version_;
  }

  void infer_round(std::size_t unit, StreamRef<Place> stream) {
    if (has_begun() && start_ == Start::announced && factor_ != 0) {
      throw UsageError("unit ", quote(plan_.units[unit].name()),
                       " has already been reduced in this backward pass. Call begin_backward_pass "
                       "for each micro-batch, and sum all uses of a unit under one acquire.");
    }
    begin_pass(only_stage(), {}, unit, stream);
  }

  /// Zeroes the gradients of tensors that are unused, frozen for now or of another stage, so that
  /// whatever lies there does not join other micro-batches' gradients.
  void zero_what_sits_out(std::size_t unit, StreamRef<Place> stream) {
    for (std::size_t i = 0; i < classes_.size(); ++i) {
      FlatLayout const& layout = classes_[i].layout(unit);
      for (FlatLayout::Entry const& entry : layout.entries()) {
        if (factor_of(i) == 0 || !usage_.sits_out(entry.id, stage_)) continue;
        for (int source = 0; source < classes_[i].sources(); ++source) {
          Place::zero(
              advance(buffer(unit, i).data, source * layout.size() + entry.range.begin, dtype_),
              bytes_of(entry.range.size(), dtype_), stream);
        }
      }
    }
  }

  void end_hold(std::size_t unit, StreamRef<Place> stream) {
    pool_.require_held(unit, "finish_backward");
    --pool_.slot(unit).holds;
    order_after(side_, stream, handed_over_);  // the reduction reads what the engine wrote
  }

  void reduce_sums_left() {
    for (ClassGradients<Place>& each : classes_) each.reduce_sums_left();
  }

  SourceStatus& status_;
  ShardingPlan const& plan_;
  PassCheck check_;
  MeshGroups<Place> const& groups_;
  StreamRef<Place> side_;
  DType dtype_;
  bool zeroes_buffers_;
  BufferPool<Place> pool_;
  Ledger<Place> ledger_;
  Usage<Place> usage_;
  std::vector<ClassGradients<Place>> classes_;
  /// Null unless there are model axes or stages.
  std::unique_ptr<ModelPlaces<Place>> places_;
  bool syncs_ = true;
  Index version_ = 0;
  Index completed_version_ = 0;

  /// How many rounds have begun since the gradients were cleared.
  Index rounds_ = 0;

  // The current round.
  Phase phase_ = Phase::none;
  Start start_ = Start::inferred;
  int stage_ = 0;
  /// For each unit, whether it has had its backward.
  std::vector<bool> is_finished_;
  /// What this rank's gradients are multiplied by. It is 0 if the rank has no data.
  float factor_ = 1;

  typename Place::Event handed_over_;
};

}  // namespace shardlib::detail
