#pragma once

#include <shardlib/comm/mesh.hpp>
#include <shardlib/fsdp/flat_param_handle.hpp>
#include <shardlib/fsdp/gatherer.hpp>
#include <shardlib/fsdp/plan.hpp>
#include <shardlib/fsdp/reducer.hpp>

#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

namespace shardlib {

/// A unit's number. The root is 0, and the others follow in the wrap policy's order.
struct Unit {
  std::size_t index = 0;
  friend bool operator==(Unit, Unit) = default;
};

enum class Pass : std::uint8_t { forward, backward };

/// A model whose parameters and gradients are sharded across a group, unit by unit.
///
/// Every rank makes the same calls in the same order, with or without data. After the first step,
/// no call allocates or makes the host wait for a GPU. The object cannot move, because optimizers
/// refer to it.
template <class Precision = FullPrecision, class Placed = Cpu>
class FullySharded {
 public:
  using Place = Placed;
  using Param = typename Precision::Param;
  using Handle = FlatParamHandle<Precision, Place>;
  using Parameters = UnitView<Param const>;
  using Gradients = UnitView<Param>;

  /// Collective. Each rank allocates and initialises only its own slices.
  /// @throws MismatchError if ranks differ in the model or the options.
  /// @throws OutOfMemoryError before allocating, if it would not fit.
  template <class Wrap, class... Inits>
  FullySharded(Group<Place> const& world, Model<Inits...> const& model, Wrap const& wrap,
               ShardingOptions const& options = {})
      : options_{options},
        plan_{agreed_plan(world, model, wrap, options)},
        mesh_{world, plan_.shards},
        handles_{make_handles()},
        gatherer_{mesh_.shard, plan_, handles_, detail::gathers_in_place(world, plan_, options)},
        reducer_{mesh_, plan_, handles_, options},
        last_use_{world.stream()} {
    for (Handle const& handle : handles_) {
      flat_shards_.push_back(handle.flat_shard());
      for (Parameter const& parameter : handle.parameters()) {
        parameters_.push_back(parameter);
        shards_.push_back(parameter.master);
      }
    }
    world.host().together("the initial values", [&] { initialise(model); });
    end_write(world.stream());
    world.synchronize(world.stream());
  }

  FullySharded(FullySharded const&) = delete;
  FullySharded& operator=(FullySharded const&) = delete;

  /// Starts no collective. Memory is freed after all queued work that uses it.
  ~FullySharded() { last_use_.try_record(side_stream()); }

  /// What each rank would allocate, found without allocating or communicating.
  template <class Wrap>
  static MemoryUse memory_needed(Group<Place> const& world, ModelInfo const& model,
                                 Wrap const& wrap, ShardingOptions const& options = {}) {
    return memory_of(world, make_plan(world, model, wrap, options), options);
  }
  [[nodiscard]] MemoryUse memory() const { return memory_of(group(), plan_, options_); }

  [[nodiscard]] std::size_t unit_count() const { return handles_.size(); }
  [[nodiscard]] static Unit root() { return {}; }
  [[nodiscard]] Handle const& handle(Unit unit) const { return handles_[checked(unit)]; }

  [[nodiscard]] Unit unit(std::string_view name) const {
    for (std::size_t index = 0; index < handles_.size(); ++index) {
      if (plan_.layouts[index].name() == name) return {index};
    }
    throw UsageError("there is no unit ", detail::quote(name), ". Use a prefix that was wrapped.");
  }

  [[nodiscard]] Unit unit_of(TensorId tensor) const {
    if (tensor.index < plan_.unit_of.size()) return {plan_.unit_of[tensor.index]};
    throw UsageError("this TensorId is not from this model. Use one that its `add` returned.");
  }

  // The callback forms. A view is valid for work queued on `stream` during the call.

  /// Calls `compute(Parameters)`.
  template <class Compute>
  void forward(Unit unit, StreamRef<Place> stream, Compute&& compute) {
    with_parameters(unit, Pass::forward, stream, std::forward<Compute>(compute));
  }

  /// Calls `compute(Parameters, Gradients)`, then reduces the gradients. Calls may nest, which is
  /// how the root collects every use of a tied tensor.
  template <class Compute>
  void backward(Unit unit, StreamRef<Place> stream, Compute&& compute) {
    Gradients const gradients = acquire_gradients(unit, stream);
    try {
      with_parameters(unit, Pass::backward, stream,
                      [&](Parameters parameters) { compute(parameters, gradients); });
    } catch (...) {
      reducer_.abandon(unit.index, stream);
      throw;
    }
    finish_backward(unit, stream);
  }

  /// Gives the weight and loss of the micro-batch whose backward pass comes next. Without it each
  /// pass weighs 1, and a new one begins when a unit comes round again.
  void begin_backward_pass(MicroBatch const& batch, StreamRef<Place> stream) {
    reducer_.begin_round(batch, stream);
  }

  /// Stands in for a pass on a rank that has no data. It matches ranks that visit the root and then
  /// each unit once: in order in forward, and in reverse inside the root in backward. For any other
  /// order, make the usual calls with a micro-batch of weight 0.
  void idle(Pass pass, StreamRef<Place> stream) {
    auto const nothing = [](auto... /*views*/) {};
    if (pass == Pass::forward) {
      for (std::size_t i = 0; i < unit_count(); ++i) forward({i}, stream, nothing);
      return;
    }
    begin_backward_pass({.weight = 0}, stream);
    backward(root(), stream, [&](auto... /*views*/) {
      for (std::size_t i = unit_count() - 1; i > 0; --i) backward({i}, stream, nothing);
    });
  }

  // The explicit forms, for autograd hooks. Acquires are counted and may overlap.

  /// Starts gathering a unit, unless it is gathered or a live unit has its buffer.
  void prefetch(Unit unit) { gatherer_.prefetch(checked(unit)); }

  /// The unit's whole tensors, until the matching `release`. Their addresses never change.
  /// @throws UsageError if a live unit has this one's buffer.
  [[nodiscard]] Parameters acquire(Unit unit, Pass pass, StreamRef<Place> stream) {
    bool const was_gathered = gatherer_.is_gathered(checked(unit));
    Parameters const view{plan_.layouts[unit.index], gatherer_.acquire(unit.index, stream)};
    // The root is visited again at the far end of a pass, where it says nothing of what is next.
    if (unit != root() || !was_gathered) prefetch_after(unit, pass);
    return view;
  }

  /// Work that is already queued on `stream` may still read the unit.
  void release(Unit unit, StreamRef<Place> stream) { gatherer_.release(checked(unit), stream); }

  /// Gathers into the caller's memory, of `handle(unit).layout().size()` elements. The view needs
  /// no release, and does not follow later changes to the weights.
  Parameters gather_into(Unit unit, std::span<Param> flat, StreamRef<Place> stream) {
    gatherer_.gather_into(checked(unit), flat, stream);
    return {plan_.layouts[unit.index], flat.data()};
  }

  /// Where this micro-batch's gradients go, until the matching `finish_backward`.
  [[nodiscard]] Gradients acquire_gradients(Unit unit, StreamRef<Place> stream) {
    Param* const flat = reducer_.acquire(checked(unit), stream);
    return {plan_.layouts[unit.index], flat};
  }

  /// The last one for a unit adds its gradients to the shards, beside the engine's next work.
  void finish_backward(Unit unit, StreamRef<Place> stream) {
    reducer_.finish(checked(unit), stream);
  }

  // A ParameterSource. Its shards are the fp32 masters. No unit may be live during these calls.

  [[nodiscard]] std::span<Shard const> shards() const { return shards_; }
  [[nodiscard]] std::span<Parameter const> parameters() const { return parameters_; }
  [[nodiscard]] Group<Place> const& group() const { return mesh_.world; }
  [[nodiscard]] Totals const* totals() const { return reducer_.totals(); }
  [[nodiscard]] Index gradient_version() const { return reducer_.reductions(); }

  void begin_access(StreamRef<Place> stream) {
    reducer_.require_none_held("the shards cannot be accessed yet");
    gatherer_.begin_write(stream);
    // Reductions write the gradient shards, and gathers read the compute copies.
    detail::order_after(stream, side_stream(), side_done_);
    reducer_.settle(stream);
  }

  void end_write(StreamRef<Place> stream) {
    for (Handle& handle : handles_) handle.refresh(stream);
    end_update(stream);
  }

  void end_update(StreamRef<Place> stream) { gatherer_.end_write(stream); }
  void clear_gradients(StreamRef<Place> stream) { reducer_.clear(stream); }

  // For checkpoints. See `ShardSource`.

  [[nodiscard]] ViewChoice& view() { return view_; }
  [[nodiscard]] std::span<Shard const> flat_shards() const { return flat_shards_; }
  [[nodiscard]] std::string flat_layout() const { return plan_.describe_units(); }
  [[nodiscard]] bool has_pending_gradients() const { return reducer_.has_begun(); }

 private:
  template <class Wrap>
  static detail::ShardingPlan make_plan(Group<Place> const& world, ModelInfo const& model,
                                        Wrap const& wrap, ShardingOptions const& options) {
    static_assert(WrapPolicy<Wrap>,
                  "shardlib: a wrap policy needs `std::vector<UnitSpec> units(ModelInfo const&) "
                  "const`; see wrap::ByKind for a model");
    return {model, wrap.units(model), options, world.size()};
  }

  template <class Wrap>
  static detail::ShardingPlan agreed_plan(Group<Place> const& world, ModelInfo const& model,
                                          Wrap const& wrap, ShardingOptions const& options) {
    constexpr std::string_view what = "the set-up of FullySharded";
    std::optional<detail::ShardingPlan> made;
    world.host().together(what, [&] { made = make_plan(world, model, wrap, options); });
    detail::ShardingPlan plan =
        std::move(made).value();  // NOLINT(bugprone-unchecked-optional-access)
    world.host().agree(
        what, detail::concat("parameters in ", dtype_of<Param>, "\nreductions in ",
                             dtype_of<typename Precision::Reduce>, '\n', plan.describe(options)));
    state_of(world).transport->require_memory("the model", memory_of(world, plan, options).total());
    return plan;
  }

  static MemoryUse memory_of(Group<Place> const& world, detail::ShardingPlan const& plan,
                             ShardingOptions const& options) {
    MemoryUse use{.gradient_buffers =
                      plan.gradients.total_size() * sizeof(Param) +
                      detail::Reducer<Precision, Place>::scratch_bytes(world, plan)};
    if (!detail::gathers_in_place(world, plan, options)) {
      use.gather_buffers = plan.gathers.total_size() * sizeof(Param);
    }
    for (FlatLayout const& layout : plan.layouts) {
      MemoryUse const unit = Handle::memory_needed(layout);
      use.masters += unit.masters;
      use.compute_copies += unit.compute_copies;
      use.gradients += unit.gradients;
    }
    return use;
  }

  [[nodiscard]] std::vector<Handle> make_handles() const {
    std::vector<Handle> handles;
    handles.reserve(plan_.layouts.size());
    for (FlatLayout const& layout : plan_.layouts) {
      // Replicas take turns at being primary, which spreads the work of measuring and saving.
      bool const primary = std::ssize(handles) % mesh_.replicate.size() == mesh_.replicate.rank();
      handles.emplace_back(mesh_.shard, layout, primary);
    }
    return handles;
  }

  template <class... Inits>
  void initialise(Model<Inits...> const& model) {
    RangeReader const reader = std::exchange(options_.initial_values, nullptr);
    for (Handle& handle : handles_) {
      reader ? handle.initialise(reader, group().stream())
             : handle.initialise(model, options_.seed, group().stream());
    }
  }

  template <class Compute>
  void with_parameters(Unit unit, Pass pass, StreamRef<Place> stream, Compute&& compute) {
    Parameters const parameters = acquire(unit, pass, stream);
    try {
      std::forward<Compute>(compute)(parameters);
    } catch (...) {
      release(unit, stream);
      throw;
    }
    release(unit, stream);
  }

  void prefetch_after(Unit unit, Pass pass) {
    bool const is_forward = pass == Pass::forward;
    if (!(is_forward ? options_.forward_prefetch : options_.backward_prefetch)) return;
    std::size_t const next = (unit.index + (is_forward ? 1 : unit_count() - 1)) % unit_count();
    if (next != root().index) gatherer_.prefetch(next);
  }

  [[nodiscard]] std::size_t checked(Unit unit) const {
    if (unit.index < handles_.size()) return unit.index;
    throw UsageError("there is no unit ", unit.index, ". Use 0 to ", handles_.size() - 1, '.');
  }

  [[nodiscard]] StreamRef<Place> side_stream() const {
    return state_of(group()).resources->side_stream();
  }

  ShardingOptions options_;
  detail::ShardingPlan plan_;
  detail::Mesh<Place> mesh_;
  std::vector<Handle> handles_;
  detail::Gatherer<Precision, Place> gatherer_;
  detail::Reducer<Precision, Place> reducer_;
  std::vector<Parameter> parameters_;
  std::vector<Shard> shards_;
  std::vector<Shard> flat_shards_;
  ViewChoice view_;
  typename Place::Event side_done_;
  detail::LastUse<Place> last_use_;
};

}  // namespace shardlib
