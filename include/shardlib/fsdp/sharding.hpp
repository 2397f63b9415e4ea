#pragma once

#include <shardlib/comm/mesh.hpp>
#include <shardlib/core/scope.hpp>
#include <shardlib/fsdp/flat_slices.hpp>
#include <shardlib/fsdp/plan.hpp>
#include <shardlib/fsdp/policies.hpp>
#include <shardlib/fsdp/unit_view.hpp>
#include <shardlib/tensor/source_status.hpp>

#include <memory>
#include <span>
#include <string>
#include <string_view>

// How the parts of this folder fit together:
//
// - wrap.hpp cuts a model into units, and set_up.hpp plans their layouts, buffers and memory.
// - tensor_class.hpp parts experts from the other tensors. See Note [Classes] there.
// - flat_unit.hpp stores a rank's slices of one unit, and initialiser.hpp fills them.
// - gatherer.hpp makes units whole, when prefetcher.hpp says so. See Note [A unit's states] there.
// - reducer.hpp takes the engine's gradients, class_gradients.hpp weights them, and
//   gradient_path.hpp carries them to their owners. See Note [Rounds] in the first.
// - model_places.hpp joins the ranks that share a micro-batch. See Note [Meshes] in mesh_roles.hpp.

namespace shardlib {
namespace detail {

template <class Place>
struct ShardingParts;

}  // namespace detail

/// All of `FullySharded` that needs no element type. Code that never looks at a weight, as
/// `Trainer` does not, can take any sharded model as this.
template <class Placed>
class ShardedModelBase {
 public:
  /// Where the engine computes.
  using Place = Placed;

  ShardedModelBase(ShardedModelBase const&) = delete;
  ShardedModelBase& operator=(ShardedModelBase const&) = delete;

  /// Starts no collective. Memory is freed after all queued work that uses it.
  virtual ~ShardedModelBase();

  /// What this rank has allocated. Like the other const members, it is not collective.
  [[nodiscard]] MemoryUse memory() const;

  /// The dtype of the weights and gradients that the engine sees.
  [[nodiscard]] DType param_dtype() const { return plan().units.front().param_dtype; }
  /// Whether the engine gives sums, and not means.
  [[nodiscard]] bool gives_sums() const { return status()->gives_sums; }
  /// How many ranks share one replica.
  [[nodiscard]] int shard_ranks() const { return plan().shard_ranks; }

  /// The model's `grains()` and `stages()`.
  /// @{
  [[nodiscard]] int grains() const { return plan().grains; }
  [[nodiscard]] int stages() const { return plan().stages.count; }
  /// @}
  /// Whether this rank runs that stage.
  [[nodiscard]] bool has_stage(int stage) const { return plan().stages.has(stage); }
  /// Whether a unit has a tensor of that stage, which must then visit it.
  [[nodiscard]] bool has_stage(Unit unit, int stage) const {
    return plan().is_at(checked(unit), stage);
  }
  /// Whether experts are shared out among data ranks. A rank with no data must then still make its
  /// passes, with no tokens and a weight of 0, to serve the others.
  [[nodiscard]] bool has_experts() const;
  /// How many gradients of each expert a pass gives: one, or with grains one for the tokens of each
  /// rank along the experts' axis.
  [[nodiscard]] int gradient_sources() const;

  /// The number of units, the root included.
  [[nodiscard]] std::size_t unit_count() const { return plan().units.size(); }
  /// Unit 0, which has the tensors that the wrap policy left out.
  [[nodiscard]] static Unit root() { return {}; }

  /// This rank's slices of a unit's trained tensors. They last as long as the model.
  /// @throws UsageError if some are experts on several ranks, which have slices of their own.
  [[nodiscard]] FlatSlices const& handle(Unit unit) const;

  /// The size of what `gather_into` writes, frozen tensors included, in elements of `param_dtype`.
  [[nodiscard]] Index gathered_size(Unit unit) const;

  /// Finds a unit by its module's prefix, or its `UnitSpec::name`. Throws `UsageError` if none has
  /// it.
  [[nodiscard]] Unit unit(std::string_view name) const;

  /// The unit to acquire for a tensor. Throws `UsageError` if the model has no such id.
  [[nodiscard]] Unit unit_of(TensorId tensor) const;

  /// What this rank's engine sees of a tensor, or of one of its grains. It lasts as long as the
  /// model.
  [[nodiscard]] LocalTensor const& local(TensorId tensor, Index own_grain = 0) const;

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
  /// unit has its second backward; where that is in doubt, the step throws. Ranks that share a
  /// micro-batch each give the weight and the loss of all of it.
  void begin_backward_pass(MicroBatch const& batch, StreamRef<Place> stream);

  /// Collective among the ranks of a stage. The same for that stage's backward pass of a
  /// micro-batch, which a rank with several stages must name. Every stage gives the weight, and
  /// only the last the loss.
  void begin_backward_pass(int stage, MicroBatch const& batch, StreamRef<Place> stream);

  /// Collective. Stands in for a pass on a rank that has no data. It matches ranks that visit each
  /// unit once, inside the unit around it: in order in forward, and in reverse in backward. For any
  /// other order, make the usual calls with a micro-batch of weight 0.
  /// With a stage, they visit just the units that have it.
  /// @throws UsageError if the model `has_experts`.
  /// @{
  void idle(Pass pass, StreamRef<Place> stream);
  void idle(int stage, Pass pass, StreamRef<Place> stream);
  /// @}

  /// Collective. `idle` within a backward pass that has begun already, with a weight of 0.
  /// @{
  void idle_units(Pass pass, StreamRef<Place> stream);
  void idle_units(int stage, Pass pass, StreamRef<Place> stream);
  /// @}

  /// Says that this micro-batch gives a tensor no gradient, while its unit's gradients are held. A
  /// step leaves a tensor alone, with no decay, if no micro-batch of any rank gave it one. That is
  /// so too for the tensors of a unit that every rank passes over. It is not collective.
  void mark_unused(TensorId tensor, StreamRef<Place> stream);

  /// Collective. From now on, steps leave just the selected tensors alone. They keep their
  /// optimizer state, and their gradients need not be written. With no selector, all train again.
  /// Tensors that the `Model` froze have no master, so they stay frozen whatever is selected.
  void set_frozen(Selector const& select);

  /// Backward passes that begin in this scope send no gradients. Each rank adds them, weighted, to
  /// an fp32 copy of the whole model, which the next pass outside the scope or the step reduces.
  /// Every rank uses it for the same passes.
  Scope no_sync();

  /// Collective. Gathers all units, into buffers that last for the scope. Forward passes within it
  /// do not communicate, so any rank may run any number. The shards cannot be accessed meanwhile.
  Scope keep_gathered();

  /// Collective. Frees the buffers that units are gathered into, and the next pass allocates them
  /// again. They may then lie elsewhere, so a unit whose forward ran before the purge is refused a
  /// backward until its forward has run again, or the weights have been written.
  void purge();

  // The explicit forms, for autograd hooks. Acquires are counted and may overlap.

  /// Collective. Starts gathering a unit, unless it is gathered or a live unit has its buffer.
  void prefetch(Unit unit);

  /// Collective. Like `ShardedModel::gather_into`, for an engine that computes on the codes of an
  /// int8 or fp8 `gather_codec`. Element i of `handle(unit).layout()` is `codes[i]` times `scales[i
  /// / 64]`.
  void gather_codes_into(Unit unit, std::span<std::uint8_t> codes, std::span<float> scales,
                         StreamRef<Place> stream);

  /// Ends one `acquire`. Work that is already queued on `stream` may still read the unit. It may
  /// prefetch, so it is collective. Throws `UsageError` if the unit is not held.
  void release(Unit unit, StreamRef<Place> stream);

  /// Ends one `acquire_gradients`. The last one for a unit is collective: it adds the gradients
  /// that `stream` has written to the shards, beside the engine's next work.
  void finish_backward(Unit unit, StreamRef<Place> stream);

  /// Frees the gradient shards for good, for a framework that keeps gradients in its own memory and
  /// updates the masters by itself. Every rank calls it, before any backward pass. The model then
  /// takes no optimizer, no clipper and no `no_sync`. All of its ranks must be data ranks.
  void free_gradient_shards();

  /// `finish_backward` for such a model. The reduction overwrites `slice`, or with `adds` is added
  /// to it. That has `handle(unit).layout().slice_size()` elements of `gradient_dtype`, aligned to
  /// 64 bytes, and is the model's until the next `begin_access`.
  void finish_backward_into(Unit unit, void* slice, bool adds, StreamRef<Place> stream);

  /// The masters, the frozen tensors and the buffers. The list lasts as long as the model.
  [[nodiscard]] std::span<Shard const> shards() const;
  /// The masters with their gradients, as a `ParameterSource`. The list lasts as long as the model.
  [[nodiscard]] std::span<Parameter const> parameters() const;
  /// All of its ranks, whatever the strategy and the mesh. The norm and the skip span them.
  [[nodiscard]] Group<Place> const& group() const;
  /// The ranks along the data axes, one for each micro-batch of a round. This rank's number there
  /// picks its data. Without a mesh it is `group()`.
  [[nodiscard]] Group<Place> const& data_group() const;
  /// The ranks along the pipeline, of which the one numbered p has the stages p, p + P and so on.
  /// Unless there are several stages, the first call is collective.
  [[nodiscard]] Group<Place> const& pipeline_group();
  /// The weight and loss of the step so far, at a fixed address in the placement's memory. Read
  /// them after `begin_access`, on that stream.
  [[nodiscard]] Totals const* totals() const;
  /// It changes with the gradients, so that `apply` can refuse a stale norm.
  [[nodiscard]] Index gradient_version() const;

  /// Collective. Completes the gradients and averages the buffers; `stream` may then read and write
  /// the shards. Throws `UsageError` while a unit is live, and inside `keep_gathered`.
  void begin_access(StreamRef<Place> stream);

  /// Collective. Converts the masters into the compute copies on `stream`. No unit may be live.
  void end_write(StreamRef<Place> stream);

  /// `end_write`, for a writer that has refreshed the compute copies or codes itself.
  void end_update(StreamRef<Place> stream);
  /// Forgets the gradients and totals, without zeroing them. Queued work on `stream` may still read
  /// them. Every rank calls it alike, with no gradients held.
  void clear_gradients(StreamRef<Place> stream);

  // For checkpoints. See `ShardSource`.

  /// What a checkpoint shows when its caller names no view. Every rank sets the same.
  [[nodiscard]] ViewChoice& view() { return view_; }
  /// What `LocalView` shows: each flat slice, and the buffers. The list lasts as long as the model.
  [[nodiscard]] std::span<Shard const> flat_shards() const;
  /// A text that differs whenever the flat slices mean something else.
  [[nodiscard]] std::string flat_layout() const;
  /// True from the start of a backward pass until the gradients are cleared.
  [[nodiscard]] bool has_pending_gradients() const;

  /// What has happened to it, for the optimizers, clippers and checkpoints that work on it.
  [[nodiscard]] std::shared_ptr<SourceStatus> const& status() const;

 protected:
  /// These are the untyped forms of the members of `FullySharded` and `ShardedModel`.
  /// @{
  ShardedModelBase(Group<Place> const& world, MeshShape const& mesh, ModelInfo const& model,
                   detail::UnitLister units, detail::Policies<Place> const& policies,
                   ShardingOptions const& options, detail::InitRunner run_init);
  static MemoryUse memory_for(Group<Place> const& world, MeshShape const& mesh,
                              ModelInfo const& model, detail::UnitLister units,
                              detail::Policies<Place> const& policies,
                              ShardingOptions const& options);

  [[nodiscard]] std::string_view name_of(Unit unit) const {
    return plan().units[checked(unit)].name();
  }
  detail::LentUnit acquire_weights(Unit unit, Pass pass, StreamRef<Place> stream);
  detail::LentUnit gather_weights(Unit unit, detail::Argument const& flat, StreamRef<Place> stream);
  detail::LentUnit lend_gradients(Unit unit, StreamRef<Place> stream);
  /// @}

  /// These two serve the way out of an exception, where no collective may start.
  /// @{
  void cancel_prefetch(Unit unit);
  void abandon_gradients(Unit unit, StreamRef<Place> stream);
  /// @}

 private:
  [[nodiscard]] detail::ShardingPlan const& plan() const;
  [[nodiscard]] std::size_t checked(Unit unit) const {
    if (unit.index < unit_count()) return unit.index;
    throw UsageError("there is no unit ", unit.index, ". Use 0 to ", unit_count() - 1, '.');
  }
  /// The same, for a unit that the engine visits.
  [[nodiscard]] std::size_t own(Unit unit) const;
  void require_stage(int stage) const;
  void require_no_experts() const;
  [[nodiscard]] Shard const& buffer_shard(TensorId tensor, DType dtype) const;
  void visit_idly(Unit unit, int stage, Pass pass, StreamRef<Place> stream);

  std::unique_ptr<detail::ShardingParts<Place>> parts_;
  ViewChoice view_;
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/fsdp/sharding.ipp>
#include <shardlib/fsdp/sharding.passes.ipp>
#endif
