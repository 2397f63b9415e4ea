#pragma once

#include <shardlib/fsdp/options.hpp>
#include <shardlib/fsdp/wrap.hpp>

#include <optional>
#include <vector>

namespace shardlib {

/// What a `FullySharded` would learn from its group and its template arguments.
struct Deployment {
  /// The size of the group.
  int ranks = 1;
  /// How many consecutive ranks a host has. Zero means that one host has them all.
  int ranks_per_host = 0;
  /// The two dtypes of `MixedPrecision`.
  /// @{
  DType param_dtype = DType::float32;
  DType reduce_dtype = DType::float32;
  /// @}
  /// Reductions are `Native`, which is the default on GPUs. A model with grains ignores it.
  bool reduces_natively = false;
  /// The shards are offloaded from a GPU to pinned memory.
  bool offloads = false;
  /// The ranks of a host can read each other's memory, as those of `launch` can.
  bool shares_memory = false;
  /// The axes of a mesh of `ranks`. With none, they are all data ranks.
  std::vector<MeshAxis> axes{};
  /// The rank to estimate for. By default it is the one that holds most.
  std::optional<int> rank{};
};

/// What a rank of a sharded model would hold.
struct ShardingEstimate {
  MemoryUse memory;  ///< What `FullySharded::memory` would report.
  int shard_ranks;   ///< How many ranks share one replica.
  /// The elements of a rank's master slices, with their padding. Optimizer state grows with this.
  Index trained_elements;
};

/// Lays a model out as `FullySharded` would, with no ranks and no allocation, so it can plan for
/// any cluster. `units` come from a wrap policy's `units(model)`.
/// @throws UsageError where the constructor of `FullySharded` would.
ShardingEstimate estimate_sharding(ModelInfo const& model, std::vector<UnitSpec> const& units,
                                   Deployment const& deployment,
                                   ShardingOptions const& options = {});

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/fsdp/estimate.ipp>
#endif
