#pragma once

#include <shardlib/core/scope.hpp>
#include <shardlib/fsdp/reducer.hpp>
#include <shardlib/fsdp/set_up.hpp>
#include <shardlib/fsdp/visit_order.hpp>

#include <array>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace shardlib::detail {

/// All of `FullySharded` that needs no element type. Its public members are that class's.
template <class Placed>
class Sharding {
 public:
  /// Where the engine computes.
  using Place = Placed;

  Sharding(Sharding const&) = delete;
  Sharding& operator=(Sharding const&) = delete;

  /// Starts no collective. Memory is freed after all queued work that uses it.
  SHARDLIB_NOINLINE virtual ~Sharding() { last_use_.try_record(side_stream()); }

  /// What this rank has allocated. Like the other const members, it is not collective.
  [[nodiscard]] MemoryUse memory() const {
    MemoryUse use = set_up_.memory(gatherer_.is_in_place());
    use.gradient_buffers += reducer_.sum_bytes();
    return use;
  }

  /// Of the weights and gradients that the engine sees.
  [[nodiscard]] DType param_dtype() const { return set_up_.policies.param; }
  /// Whether the engine gives sums, and not means.
  [[nodiscard]] bool gives_sums() const { return options().gives_sums; }
  /// How many ranks share one replica.
  [[nodiscard]] int shard_ranks() const { return plan().shards; }

  /// The root included.
  [[nodiscard]] std::size_t unit_count() const { return units_.size(); }
  /// Unit 0, which has the tensors that the wrap policy left out.
  [[nodiscard]] static Unit root() { return {}; }

  /// The storage of a unit's trained tensors. It lasts as long as the model.
  [[nodiscard]] FlatParamHandle<Place> const& handle(Unit unit) const {
    return units_[checked(unit)].trained;
  }

  /// The elements that `gather_into` writes.
  [[nodiscard]] Index gathered_size(Unit unit) const { return plan().gathered_size(checked(unit)); }

  /// By its module's prefix, or its `UnitSpec::name`. Throws `UsageError` if there is none.
  [[nodiscard]] Unit unit(std::string_view name) const {
    for (std::size_t index = 0; index < units_.size(); ++index) {
      if (plan().layouts[index].name() == name) return {index};
    }
    throw UsageError("there is no unit ", quote(name), ". Use a prefix that was wrapped.");
  }

  /// The unit to acquire for a tensor. Throws `UsageError` if the model has no such id.
  [[nodiscard]] Unit unit_of(TensorId tensor) const {
    if (tensor.index < plan().unit_of.size()) return {plan().unit_of[tensor.index]};
    throw UsageError("this TensorId is not from this model. Use one that its `add` returned.");
  }

  /// A buffer, which the engine may read and write at any time. Its address never changes. A step
  /// averages buffers on the step's stream.
  /// @throws UsageError unless `T` is the buffer dtype.
  template <TrainingFloat T>
  [[nodiscard]] TensorView<T> buffer(TensorId tensor) const {
    Shard const& shard = buffer_shard(tensor, dtype_of<T>);
    return {static_cast<T*>(shard.data), shard.tensor->shape};
  }

  /// Collective. Gives the weight and loss of the micro-batch whose backward pass comes next. The
  /// loss is read on `stream`. Without this call each pass weighs 1, and a new one begins when a
  /// unit comes round again.
  void begin_backward_pass(MicroBatch const& batch, StreamRef<Place> stream) {
    reducer_.begin_round(batch, stream);
  }

  /// Collective. Stands in for a pass on a rank that has no data. It matches ranks that visit each
  /// unit once, inside the unit around it: in order in forward, and in reverse in backward. For any
  /// other order, make the usual calls with a micro-batch of weight 0.
  void idle(Pass pass, StreamRef<Place> stream) {
    if (pass == Pass::backward) begin_backward_pass({.weight = 0}, stream);
    visit_idly(root(), pass, stream);
  }

  /// Says that this micro-batch gives a tensor no gradient, while its unit's gradients are held. A
  /// step leaves a tensor alone, with no decay, if no micro-batch of any rank gave it one. That is
  /// so too for the tensors of a unit that every rank passes over. It is not collective.
  void mark_unused(TensorId tensor, StreamRef<Place> stream) {
    reducer_.mark_unused(unit_of(tensor).index, tensor, stream);
  }

  /// Collective. From now on, steps leave just the selected tensors alone. They keep their
  /// optimizer state, and their gradients need not be written. With no selector, all train again.
  void set_frozen(Selector const& select) {
    constexpr std::string_view what = "what is frozen";
    std::vector<bool> chosen;
    std::string names;
    group().host().together(what, [&] {
      for (Parameter const& parameter : parameters_) {
        chosen.push_back(select && select(*parameter.master.tensor));
        if (chosen.back()) names += quote(parameter.master.tensor->name) + '\n';
      }
    });
    group().host().agree(what, names);
    for (std::size_t i = 0; i < chosen.size(); ++i) reducer_.set_frozen(i, chosen[i]);
  }

  /// Backward passes that begin in this scope send no gradients. Each rank adds them, weighted, to
  /// an fp32 copy of the whole model, which the next pass outside the scope or the step reduces.
  /// Every rank uses it for the same passes.
  Scope no_sync() {
    return Scope{[this, before = reducer_.set_syncs(false)] { reducer_.set_syncs(before); }};
  }

  /// Collective. Gathers all units, into buffers that last for the scope. Forward passes within it
  /// do not communicate, so any rank may run any number. The shards cannot be accessed meanwhile.
  Scope keep_gathered() {
    gatherer_.keep_all(group().host());
    return Scope{[this] { gatherer_.stop_keeping(); }};
  }

  /// Forgets what is gathered, so that the next acquire gathers again. Every write does this
  /// itself. The pool of buffers stays. Every rank calls it alike.
  void purge() { gatherer_.purge(); }

  // The explicit forms, for autograd hooks. Acquires are counted and may overlap.

  /// Collective. Starts gathering a unit, unless it is gathered or a live unit has its buffer.
  void prefetch(Unit unit) { gatherer_.prefetch(checked(unit)); }

  /// Ends one `acquire`. Work that is already queued on `stream` may still read the unit. It may
  /// prefetch, so it is collective. Throws `UsageError` if the unit is not held.
  void release(Unit unit, StreamRef<Place> stream) {
    gatherer_.release(checked(unit), stream);
    if (gatherer_.is_held(unit.index) || !prefetches_on_release_[unit.index]) return;
    prefetches_on_release_[unit.index] = false;
    // A unit that was only recomputed is about to be acquired again.
    if (reducer_.has_lent(unit.index)) prefetch_after(unit, Pass::backward);
  }

  /// Ends one `acquire_gradients`. The last one for a unit is collective: it adds the gradients
  /// that `stream` has written to the shards, beside the engine's next work.
  void finish_backward(Unit unit, StreamRef<Place> stream) {
    reducer_.finish(checked(unit), stream);
  }

  /// The masters, the frozen tensors and the buffers. The list lasts as long as the model.
  [[nodiscard]] std::span<Shard const> shards() const { return shards_; }
  /// The masters with their gradients, as a `ParameterSource`. The list lasts as long as the model.
  [[nodiscard]] std::span<Parameter const> parameters() const { return parameters_; }
  /// The one that it was made with: all ranks, whatever the strategy.
  [[nodiscard]] Group<Place> const& group() const { return grid_.world; }
  /// In the placement's memory, at a fixed address. Read it after `begin_access`, on that stream.
  [[nodiscard]] Totals const* totals() const { return reducer_.ledger().totals(); }
  /// It changes with the gradients, so that `apply` can refuse a stale norm.
  [[nodiscard]] Index gradient_version() const { return reducer_.version(); }

  /// Collective. Completes the gradients and averages the buffers; `stream` may then read and write
  /// the shards. Throws `UsageError` while a unit is live, and inside `keep_gathered`.
  void begin_access(StreamRef<Place> stream) {
    gatherer_.begin_write(stream);
    bool const has_trained = reducer_.complete(stream);
    {
      Span const span = traced_wait(group(), "for the last reductions", stream);
      // Reductions write the gradient shards, and gathers read the compute copies.
      order_after(stream, side_stream(), side_done_);
    }
    reducer_.settle(stream);
    if (has_trained) averaged_buffers_.average(reducer_.ledger().had_data(), stream);
  }

  /// Collective. Rounds the masters into the compute copies on `stream`. No unit may be live.
  void end_write(StreamRef<Place> stream) {
    for (UnitHandles<Place>& unit : units_) unit.trained.refresh(stream);
    end_update(stream);
  }

  /// `end_write`, for a writer that has refreshed the compute copies or codes itself.
  void end_update(StreamRef<Place> stream) { gatherer_.end_write(stream); }
  /// Forgets the gradients and totals, without zeroing them. Queued work on `stream` may still read
  /// them. Every rank calls it alike, with no gradients held.
  void clear_gradients(StreamRef<Place> stream) { reducer_.clear(stream); }

  // For checkpoints. See `ShardSource`.

  /// What a checkpoint shows when its caller names no view. Every rank sets the same.
  [[nodiscard]] ViewChoice& view() { return view_; }
  /// What `LocalView` shows: each flat slice, and the buffers. The list lasts as long as the model.
  [[nodiscard]] std::span<Shard const> flat_shards() const { return flat_shards_; }
  /// A text that differs whenever the flat slices mean something else.
  [[nodiscard]] std::string flat_layout() const { return plan().describe_units(); }
  /// True from the start of a backward pass until the gradients are cleared.
  [[nodiscard]] bool has_pending_gradients() const { return reducer_.has_begun(); }

 protected:
  /// Runs a tensor's init op with a seed.
  using InitRunner = Callback<void(TensorId, Shard const&, std::uint64_t)>;

  SHARDLIB_NOINLINE Sharding(Group<Place> const& world, SetUp<Place> set_up, InitRunner run_init)
      : set_up_{std::move(set_up)},
        grid_{world, set_up_.seating, options()},
        units_{make_handles()},
        buffers_{world, plan().buffers, options().buffer_dtype, false},
        averaged_buffers_{world, plan().averaged_buffers, options().buffer_dtype, true},
        gatherer_{grid_, plan(), units_, options(), set_up_.gathers_in_place(grid_.shard)},
        reducer_{grid_, set_up_.seating, plan(), units_, set_up_.policies, options()},
        orders_{VisitOrder{plan().order_of(Pass::forward)},
                VisitOrder{plan().order_of(Pass::backward)}},
        prefetches_on_release_(units_.size()),
        last_use_{world.stream()} {
    list_shards();
    initialise(run_init);
    end_write(world.stream());
    world.synchronize(world.stream());
  }

  [[nodiscard]] ShardingPlan const& plan() const { return set_up_.plan; }
  [[nodiscard]] ShardingOptions const& options() const { return set_up_.options; }

  Gathered acquire_weights(Unit unit, Pass pass, StreamRef<Place> stream) {
    // The root is visited again at the far end of a pass, where it says nothing of what is next.
    bool const moves_on = !gatherer_.is_keeping() && !gatherer_.is_held(checked(unit)) &&
                          (unit != root() || !gatherer_.is_gathered(0));
    Gathered const gathered = gatherer_.acquire(checked(unit), stream);
    // While gradients are out, a forward is one that is being recomputed.
    if (moves_on) look_ahead(unit, reducer_.is_lending() ? Pass::backward : pass);
    return gathered;
  }

  Gathered gather_weights(Unit unit, Argument const& flat, StreamRef<Place> stream) {
    require_count("gather_into's memory", flat.count, gathered_size(unit), "`gathered_size`");
    return gatherer_.gather_into(unit.index, flat.data, stream);
  }

  [[nodiscard]] Gatherer<Place>& gatherer() { return gatherer_; }

  void* lend_gradients(Unit unit, StreamRef<Place> stream) {
    return reducer_.acquire(checked(unit), stream);
  }

  /// So that a release on the way out of an exception starts no collective.
  void cancel_prefetch(Unit unit) { prefetches_on_release_[unit.index] = false; }

  void abandon_gradients(Unit unit, StreamRef<Place> stream) {
    reducer_.abandon(unit.index, stream);
  }

 private:
  [[nodiscard]] std::vector<UnitHandles<Place>> make_handles() const {
    std::vector<UnitHandles<Place>> units;
    units.reserve(plan().layouts.size());
    for (FlatLayout const& layout : plan().layouts) {
      // Replicas take turns at being primary, which spreads the work of measuring and saving.
      bool const primary = std::ssize(units) % grid_.replicate.size() == grid_.replicate.rank();
      FlatLayout const& frozen = plan().frozen[units.size()];
      units.push_back(
          {FlatParamHandle<Place>{grid_.shard, layout, set_up_.handle_options(false, primary)}});
      if (frozen.entries().empty()) continue;
      units.back().frozen =
          FlatParamHandle<Place>{grid_.shard, frozen, set_up_.handle_options(true, primary)};
    }
    return units;
  }

  template <class Visit>
  void for_each_handle(Visit visit) {
    for (UnitHandles<Place>& unit : units_) {
      visit(unit.trained);
      if (unit.frozen) visit(*unit.frozen);
    }
  }

  void list_shards() {
    for_each_handle([&](FlatParamHandle<Place> const& handle) {
      flat_shards_.push_back(handle.flat_shard());
      shards_.insert(shards_.end(), handle.shards().begin(), handle.shards().end());
      for (Parameter parameter : handle.parameters()) {
        parameter.is_used = reducer_.usage().flag(parameters_.size());
        parameters_.push_back(parameter);
      }
    });
    for (std::span<Shard const> const whole : {buffers_.shards(), averaged_buffers_.shards()}) {
      shards_.insert(shards_.end(), whole.begin(), whole.end());
      flat_shards_.insert(flat_shards_.end(), whole.begin(), whole.end());
    }
  }

  void initialise(InitRunner run_init) {
    RangeReader const reader = std::exchange(set_up_.options.initial_values, nullptr);
    bool const follows_rank_0 = reader && options().sync_module_states;
    auto const fill = [&](TensorId id, Shard const& shard) {
      if (!reader) return run_init(id, shard, options().seed);
      (follows_rank_0 ? read_rank_0_values : read_own_values)(group(), reader, shard);
    };
    auto const fill_all = [&] {
      for_each_handle([&](FlatParamHandle<Place>& handle) { handle.initialise(fill); });
      buffers_.initialise(fill);
      averaged_buffers_.initialise(fill);
    };
    follows_rank_0 ? fill_all() : group().host().together("the initial values", fill_all);
  }

  [[nodiscard]] Shard const& buffer_shard(TensorId tensor, DType dtype) const {
    Shard const* shard = buffers_.find(tensor);
    if (shard == nullptr) shard = averaged_buffers_.find(tensor);
    if (shard == nullptr) {
      throw UsageError("tensor number ", tensor.index,
                       " of the model is not a buffer. Use an id that `add_buffer` returned.");
    }
    if (shard->dtype == dtype) return *shard;
    throw UsageError("the buffer ", quote(shard->tensor->name), " holds ", shard->dtype, ", not ",
                     dtype, ". Ask for it as that, or change buffer_dtype.");
  }

  void visit_idly(Unit unit, Pass pass, StreamRef<Place> stream) {
    bool const is_backward = pass == Pass::backward;
    if (is_backward) lend_gradients(unit, stream);
    acquire_weights(unit, pass, stream);
    std::vector<std::size_t> const& inner = plan().children[unit.index];
    for (std::size_t i = 0; i < inner.size(); ++i) {
      visit_idly({inner[is_backward ? inner.size() - 1 - i : i]}, pass, stream);
    }
    release(unit, stream);
    if (is_backward) finish_backward(unit, stream);
  }

  void look_ahead(Unit unit, Pass pass) {
    orders_[static_cast<std::size_t>(pass)].visit(unit.index);
    BackwardPrefetch const backward = options().backward_prefetch;
    if (pass == Pass::forward ? options().forward_prefetch : backward == BackwardPrefetch::before) {
      prefetch_after(unit, pass);
    } else if (pass == Pass::backward && backward == BackwardPrefetch::after) {
      // By the time that a unit around others is released, its successor has been and gone.
      prefetches_on_release_[unit.index] = plan().children[unit.index].empty();
    }
  }

  void prefetch_after(Unit unit, Pass pass) {
    auto const next = orders_[static_cast<std::size_t>(pass)].after(unit.index);
    if (next) gatherer_.prefetch(*next);
  }

  [[nodiscard]] std::size_t checked(Unit unit) const {
    if (unit.index < units_.size()) return unit.index;
    throw UsageError("there is no unit ", unit.index, ". Use 0 to ", units_.size() - 1, '.');
  }

  [[nodiscard]] StreamRef<Place> side_stream() const {
    return state_of(group()).resources->side_stream();
  }

  SetUp<Place> set_up_;
  Grid<Place> grid_;
  std::vector<UnitHandles<Place>> units_;
  ModelBuffers<Place> buffers_;
  ModelBuffers<Place> averaged_buffers_;
  Gatherer<Place> gatherer_;
  Reducer<Place> reducer_;
  /// By pass.
  std::array<VisitOrder, 2> orders_;
  std::vector<bool> prefetches_on_release_;
  std::vector<Parameter> parameters_;
  std::vector<Shard> shards_;
  std::vector<Shard> flat_shards_;
  ViewChoice view_;
  typename Place::Event side_done_;
  LastUse<Place> last_use_;
};

}  // namespace shardlib::detail
