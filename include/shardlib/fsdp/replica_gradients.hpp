#pragma once

#include <shardlib/fsdp/flat_slices.hpp>
#include <shardlib/tensor/mover.hpp>

#include <span>
#include <vector>

namespace shardlib::detail {

/// This rank's shards of a tensor's gradient, of those parts that `takes` accepts. It may edit
/// them.
std::vector<Shard> gradient_shards(FlatSlices const& unit, FlatLayout::Entry const& entry,
                                   Callback<bool(LocalTensor::Part const&, Shard&)> takes);

/// Gives each copy of a tensor on the mesh the gradient of the first. See Note [Meshes].
class ReplicaGradients {
 public:
  /// Collective. `units` are the slices of each unit's trained tensors.
  ReplicaGradients(AnyGroup const& world, std::span<FlatSlices const* const> units);

  /// Collective.
  void copy(NativeStream stream) { mover_.run(plan_, firsts_, copies_, stream); }

 private:
  Mover mover_;
  std::vector<LaidOutTensor> firsts_;
  std::vector<LaidOutTensor> copies_;
  TransferPlan plan_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/fsdp/replica_gradients.ipp>
#endif
