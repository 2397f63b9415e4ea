#pragma once

#include <shardlib/comm/lineage.hpp>
#include <shardlib/fsdp/options.hpp>
#include <shardlib/tensor/model.hpp>

#include <string>
#include <vector>

// Note [Meshes]
// A mesh's axes are data axes, whose ranks see different micro-batches, or model axes, whose ranks
// work on one together. A rank's place on the model axes decides its local tensors. Those are
// packed into flat buffers and sliced over the data axes, just as whole tensors are without a mesh.
//
// Every local tensor has the room of the largest, so all ranks have buffers of one size with the
// tensors at the same offsets. Three things then join the model places:
//
// - `PartialSums` adds the addends of a gradient, before its unit is reduced over the data axes.
// - `ReplicaGradients` gives every copy of a tensor the gradient of the first, before a step. So
//   copies stay equal bit for bit, even if the engine or the network adds in varying orders.
// - `ReplicaCheck` refuses an early step in which copies' gradients differ by more than rounding,
//   since that copying would hide a `PartialGradient` that was left out.

namespace shardlib::detail {

/// A mesh, parted into its data axes and its model axes. See Note [Meshes].
struct MeshRoles {
  /// @throws UsageError if an axis has no role, or a tensor's layout cannot work.
  MeshRoles(MeshShape whole, int rank, ModelInfo const& declared, ShardingOptions const& options);

  /// The mesh of ranks that are all data ranks.
  static MeshShape only_data(int ranks) { return {{{"data", ranks}}}; }

  /// The ranks that have this one's model place, in the order of their data places.
  [[nodiscard]] std::vector<int> data_ranks() const;
  /// What ranks must agree on.
  [[nodiscard]] std::string describe() const;

  MeshShape mesh;
  MeshShape data{};
  MeshShape model{};
  int data_place = 0;
  int model_place = 0;

 private:
  /// The rank's place in the grid of some of the mesh's axes.
  [[nodiscard]] int place_in(MeshShape const& part, int rank) const;
};

/// A job of one rank needs no mesh. In any other, a tensor that is placed on an axis which the
/// ranks lack would be held whole, although its engine may expect a share.
/// @throws UsageError that names the tensor and the axis.
void require_axes(ModelInfo const& model, TensorId tensor, MeshShape const& mesh,
                  Lineage const& ranks);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/fsdp/mesh_roles.ipp>
#endif
