#pragma once

#include <shardlib/embedding/maybe_shard.hpp>
#include <shardlib/fsdp/fully_sharded.hpp>

#include <concepts>
#include <optional>
#include <type_traits>

/// @file
/// `maybe_shard` for a model that has both embedding tables and dense tensors.

namespace shardlib {

/// Every rank gives the same options.
struct JointShardOptions {
  /// @{
  /// As in `MaybeShardOptions`. The dense part's bytes are added to `planner.dense_bytes`,
  /// or to its `offloaded_bytes`.
  std::optional<EmbeddingPlan> plan{};
  PlannerOptions planner{};
  TableOptions tables{};
  /// @}
  /// As for `FullySharded`. By default every rank holds all the dense tensors. Options of your own
  /// bring their `strategy`, which is `full_shard` unless you set it.
  ShardingOptions dense{.strategy = Strategy::no_shard};
  /// The bytes that optimizers and averages will keep for each trained dense weight. The default is
  /// AdamW's two fp32 moments.
  std::size_t state_bytes_per_weight = 8;
};

/// The two parts of a model, each of which is used as if it had been made alone. It cannot move.
template <class Precision = FullPrecision, class Place = Cpu, class StatePlace = Place>
struct JointlySharded {
  ShardedTables<Place> tables;                       ///< For lookups and sparse optimizers.
  FullySharded<Precision, Place, StatePlace> dense;  ///< For the engine and dense optimizers.
};

/// Collective. Shards the tables by a plan that leaves each rank room for the dense tensors, with
/// their gradients, buffers and optimizer state, and then makes those.
/// @tparam Offload `Pinned` keeps the dense part's shards in host memory, as for `FullySharded`.
/// @throws OutOfMemoryError with the figures, before anything is allocated, if no plan fits.
template <class Precision = FullPrecision, class Offload = void, class Place,
          std::derived_from<ModelInfo> DenseModel, class Wrap = wrap::None>
auto maybe_shard(Group<Place> const& world, Tables const& tables, DenseModel const& model,
                 JointShardOptions const& options = {}, Wrap const& wrap = {}) {
  using StatePlace = std::conditional_t<std::is_void_v<Offload>, Place, Offload>;
  MemoryUse const use =
      FullySharded<Precision, Place, StatePlace>::memory_needed(world, model, wrap, options.dense);
  MaybeShardOptions sparse{options.plan, options.planner, options.tables};
  sparse.planner.dense_bytes += use.total() - use.offloaded;
  sparse.planner.offloaded_bytes += use.offloaded;
  std::size_t const weights = use.gradients / size_of(options.dense.gradient_dtype);
  (std::is_same_v<StatePlace, Place> ? sparse.planner.dense_bytes
                                     : sparse.planner.offloaded_bytes) +=
      weights * options.state_bytes_per_weight;
  return JointlySharded<Precision, Place, StatePlace>{maybe_shard(world, tables, sparse),
                                                      {world, model, wrap, options.dense}};
}

}  // namespace shardlib
