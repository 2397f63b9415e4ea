#pragma once

#include <shardlib/comm/lineage.hpp>
#include <shardlib/fsdp/options.hpp>
#include <shardlib/tensor/model.hpp>

#include <string>
#include <utility>
#include <vector>

// Note [Meshes]
// A mesh's axes are data axes, whose ranks see different micro-batches, model axes, whose ranks
// work on one together, and at most one pipeline, whose ranks work on it in turn. A rank's place
// on the last two decides its local tensors. Those are packed into flat buffers and sliced over the
// data axes, just as whole tensors are without a mesh. Experts are split along a data axis too: see
// Note [Classes] in tensor_class.hpp.
//
// Every local tensor has the room of the largest, so the ranks of a stage have buffers of one size
// with the tensors at the same offsets. These then join the places:
//
// - `PartialSums` adds the addends of a gradient, before its unit is reduced over the data axes.
// - `PipelinePlaces` adds a tied tensor's gradients at its first stage, before a step.
// - `ReplicaGradients` then gives every copy of a tensor the gradient of the first. So copies stay
//   equal bit for bit, even if the engine or the network adds in varying orders.
// - `ReplicaCheck` refuses an early step in which copies' gradients differ by more than rounding,
//   since that copying would hide a `PartialGradient` that was left out.

namespace shardlib::detail {

/// A mesh's axes by their roles, and a rank's place along them. See Note [Meshes].
struct MeshRoles {
  /// An axis that a mesh has at most one of. Without it the name is empty.
  struct Line {
    std::string name{};
    int size = 1;
    int place = 0;
  };

  /// @throws UsageError if an axis has no role, or a tensor's layout cannot work.
  MeshRoles(MeshShape whole, int rank, ModelInfo const& declared, ShardingOptions const& options);

  /// The mesh of ranks that are all data ranks.
  static MeshShape only_data(int ranks) { return {{{"data", ranks}}}; }

  /// A rank's place in the grid of some of the mesh's axes.
  [[nodiscard]] int place_in(MeshShape const& part, int rank) const;
  /// The ranks that differ from this one only on the data axes, in the order of their data places.
  [[nodiscard]] std::vector<int> data_ranks() const;
  /// Where a data place lies along the axis of the experts.
  [[nodiscard]] int expert_place_of(int place) const;
  /// The axes that tensors are placed on, and this rank's place there. Unless the tensors are
  /// experts, the axis of those has the size 1.
  [[nodiscard]] std::pair<MeshShape, int> grid(bool of_experts) const;
  /// How many ranks work on each micro-batch.
  [[nodiscard]] int sharers() const { return model.size() * pipeline.size; }
  /// What ranks must agree on.
  [[nodiscard]] std::string describe() const;

  MeshShape mesh;
  MeshShape data{};
  MeshShape model{};
  Line pipeline{};
  /// It is one of the data axes.
  Line experts{};
  int data_place = 0;
  int model_place = 0;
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
