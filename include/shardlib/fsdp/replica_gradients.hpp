#pragma once

#include <shardlib/fsdp/flat_slices.hpp>
#include <shardlib/tensor/mover.hpp>

#include <span>
#include <vector>

namespace shardlib::detail {

/// Gives each copy of a tensor on the model axes the gradient of the first. See Note [Meshes].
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
