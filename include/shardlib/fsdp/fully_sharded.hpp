#pragma once

#include <shardlib/fsdp/mesh_roles.hpp>
#include <shardlib/fsdp/sharding.hpp>

#include <span>
#include <type_traits>
#include <utility>

namespace shardlib {

/// What an engine sees of a `FullySharded`: only the type of its weights and its placement. Write
/// the engine against this, and it compiles once for all reduce dtypes, with or without offload.
///
/// The members that need no element type are those of `ShardedModelBase`.
template <class ParamType, class Place = Cpu>
class ShardedModel : public ShardedModelBase<Place> {
 public:
  /// The type of the weights and of the gradients: float, bf16 or fp16.
  using Param = ParamType;
  /// A unit's whole weights, frozen ones included, in memory that the model or the caller owns.
  using Weights = UnitView<Param const>;
  /// A unit's whole gradients. They arrive zeroed, unless the options say `overwrites_gradients`.
  using Gradients = UnitView<Param>;

  /// Collective, except inside `keep_gathered`. Calls `compute(Weights)`. The view is valid for
  /// work queued on `stream` during the call.
  template <class Compute>
  void forward(Unit unit, StreamRef<Place> stream, Compute&& compute) {
    with_weights(unit, Pass::forward, stream, std::forward<Compute>(compute));
  }

  /// A `forward` that is run again during the backward pass, just before the unit's `backward`. The
  /// unit is gathered once for both. Inside any `backward`, `forward` does the same.
  template <class Compute>
  void recompute(Unit unit, StreamRef<Place> stream, Compute&& compute) {
    with_weights(unit, Pass::backward, stream, std::forward<Compute>(compute));
  }

  /// Collective. Calls `compute(Weights, Gradients)`, then reduces the gradients, unless it
  /// threw. The views are valid for work queued on `stream` during the call. Calls may nest, which
  /// is how the root collects every use of a tied tensor.
  template <class Compute>
  void backward(Unit unit, StreamRef<Place> stream, Compute&& compute) {
    Gradients const gradients = acquire_gradients(unit, stream);
    try {
      with_weights(unit, Pass::backward, stream,
                   [&](Weights weights) { compute(weights, gradients); });
    } catch (...) {
      this->abandon_gradients(unit, stream);
      throw;
    }
    this->finish_backward(unit, stream);
  }

  // The explicit forms, for autograd hooks.

  /// Collective, except inside `keep_gathered`. The unit's whole tensors, for work queued on
  /// `stream` until the matching `release`. Acquires are counted and may overlap. Outside
  /// `keep_gathered`, the addresses change only with a `purge`.
  /// @throws UsageError if a live unit has this one's buffer.
  [[nodiscard]] Weights acquire(Unit unit, Pass pass, StreamRef<Place> stream) {
    return detail::Access::make<Weights>(this->acquire_weights(unit, pass, stream));
  }

  /// Collective. Gathers into the caller's memory, of `gathered_size(unit)` elements, in the order
  /// of `stream`. The view needs no release, and does not follow later changes to the weights.
  Weights gather_into(Unit unit, std::span<Param> flat, StreamRef<Place> stream) {
    auto const memory = detail::argument<Place>(flat, "gather_into's memory");
    return detail::Access::make<Weights>(this->gather_weights(unit, memory, stream));
  }

  /// Where this micro-batch's gradients go, for work queued on `stream` until the matching
  /// `finish_backward`. It is collective if it has to begin a backward pass.
  /// @throws UsageError if a live unit has this one's buffer.
  [[nodiscard]] Gradients acquire_gradients(Unit unit, StreamRef<Place> stream) {
    return detail::Access::make<Gradients>(this->lend_gradients(unit, stream));
  }

 protected:
  using ShardedModelBase<Place>::ShardedModelBase;

 private:
  template <class Compute>
  void with_weights(Unit unit, Pass pass, StreamRef<Place> stream, Compute&& compute) {
    Weights const weights = acquire(unit, pass, stream);
    try {
      TraceSpan const span =
          this->group().trace(Activity::engine, pass == Pass::forward ? "forward" : "backward",
                              this->name_of(unit), stream);
      std::forward<Compute>(compute)(weights);
    } catch (...) {
      this->cancel_prefetch(unit);
      this->release(unit, stream);
      throw;
    }
    this->release(unit, stream);
  }
};

namespace detail {

/// Runs a wrap policy on a model, as a `UnitLister`.
template <class Wrap>
struct UnitsOf {
  static_assert(WrapPolicy<Wrap>,
                "shardlib: a wrap policy needs `std::vector<UnitSpec> units(ModelInfo const&) "
                "const`; see wrap::ByKind for a model");
  Wrap const& wrap;
  ModelInfo const& model;
  std::vector<UnitSpec> operator()() const { return wrap.units(model); }
};

}  // namespace detail

/// A model whose parameters and gradients are sharded across a group, unit by unit.
///
/// Every rank makes the same calls in the same order, with or without data. After the first step,
/// no pass allocates or makes the host wait for a GPU, except the first under `no_sync` or after a
/// `purge`. The object cannot move, because optimizers refer to it.
///
/// `FullySharded<Precision, Cuda, Pinned>` is CPU offload: the shards, and the state of optimizers
/// and averages over them, are in host memory, and the GPU keeps only the buffers of live units.
template <class Precision = FullPrecision, class Place = Cpu, class StatePlace = Place>
class FullySharded : public ShardedModel<typename detail::Checked<Precision, Place>::Param, Place> {
  static_assert(std::is_same_v<StatePlace, Place> ||
                    (Place::memory == Memory::device && StatePlace::memory == Memory::pinned),
                "shardlib: StatePlace must be Place, or Pinned to offload from Cuda");

 public:
  /// Collective. Each rank allocates and initialises only its own slices, and the host waits for
  /// that. `model` and `wrap` are not used afterwards.
  /// @throws MismatchError if ranks differ in the model or the options.
  /// @throws OutOfMemoryError before allocating, if it would not fit.
  template <class Wrap, class... Inits>
  FullySharded(Group<Place> const& world, Model<Inits...> const& model, Wrap const& wrap,
               ShardingOptions const& options = {})
      : FullySharded{world, detail::MeshRoles::only_data(world.size()), model, wrap, options} {}

  /// Collective. The same on a mesh: each rank's engine sees the local tensors that `Model::place`
  /// gives it, and those are sharded over the options' `data_axes`.
  /// @throws UsageError if a layout cannot work, or an axis has no tensor and is no data axis.
  template <class Wrap, class... Inits>
  FullySharded(Mesh<Place> const& mesh, Model<Inits...> const& model, Wrap const& wrap,
               ShardingOptions const& options = {})
      : FullySharded{mesh.world(), mesh.shape(), model, wrap, options} {}

  /// What this rank would allocate, found without allocating. It communicates only to find the
  /// ranks of a host, for `hybrid_shard` without `shard_ranks`.
  /// @{
  template <class Wrap>
  static MemoryUse memory_needed(Group<Place> const& world, ModelInfo const& model,
                                 Wrap const& wrap, ShardingOptions const& options = {}) {
    return FullySharded::memory_for(world, detail::MeshRoles::only_data(world.size()), model,
                                    detail::UnitsOf<Wrap>{wrap, model}, policies(model), options);
  }
  template <class Wrap>
  static MemoryUse memory_needed(Mesh<Place> const& mesh, ModelInfo const& model, Wrap const& wrap,
                                 ShardingOptions const& options = {}) {
    return FullySharded::memory_for(mesh.world(), mesh.shape(), model,
                                    detail::UnitsOf<Wrap>{wrap, model}, policies(model), options);
  }
  /// @}

 private:
  template <class Wrap, class... Inits>
  FullySharded(Group<Place> const& world, MeshShape const& mesh, Model<Inits...> const& model,
               Wrap const& wrap, ShardingOptions const& options)
      : FullySharded::ShardedModel{world,
                                   mesh,
                                   model,
                                   detail::UnitsOf<Wrap>{wrap, model},
                                   policies(model),
                                   options,
                                   detail::InitsOf<Place, Inits...>{model, world.stream()}} {}

  /// A model with grains asks for the same bits, so its default algorithm is `Ordered` on GPUs too.
  static detail::Policies<Place> policies(ModelInfo const& model) {
    using Policies = detail::Policies<Place>;
    if (model.grains() > 0) return Policies::template of<Precision, StatePlace, Ordered>();
    return Policies::template of<Precision, StatePlace>();
  }
};

}  // namespace shardlib
