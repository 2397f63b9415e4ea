#pragma once

#include <shardlib/fsdp/flat_param.hpp>
#include <shardlib/fsdp/mesh_roles.hpp>
#include <shardlib/fsdp/plan.hpp>
#include <shardlib/fsdp/policies.hpp>

#include <span>
#include <vector>

// Note [Classes]
// A tensor is sharded over the data ranks that hold the same local tensor. For most that is all of
// them. An expert is split along one data axis, so its holders are a line across the others. Each
// of these two classes of tensors has flat buffers, groups, gathers and reductions of its own,
// while the engine sees one unit. With one rank along the axis, experts are tensors like any other.
//
// An expert's gradient comes from the tokens of every rank along its axis, which are its sources.
// No one weight suits that, so the engine gives sums, the holders add them as they are, and the
// step divides once. A holder with no data of its own counts like any other. For the same bits the
// engine gives each source's gradient apart, and they are folded as their micro-batches' are.

namespace shardlib::detail {

/// Tensors that are sharded over the same ranks. See Note [Classes].
struct TensorClass {
  /// The model's options, as they work out on these ranks.
  ShardingOptions options;
  /// The ranks of the whole mesh that hold the same local tensors, in the order of their data
  /// places.
  std::vector<int> holders;
  /// The positions in that list, on the axes "replicate" and "shard".
  MeshShape mesh;
  ShardingPlan plan;
  bool is_of_experts = false;
  /// How many gradients of each tensor a backward pass gives.
  int sources = 1;

  /// Whether the slices of a unit form one array, so that nothing needs gathering.
  [[nodiscard]] bool gathers_in_place(Numerics const& numerics, bool ranks_share_memory) const;
  [[nodiscard]] SliceFormat format(Numerics const& numerics, bool primary = true) const;
  /// This rank's stages whose gradients of a unit are summed apart until the step. They have the
  /// later use of a tied tensor, whose earlier one is on this rank too but on other meshes is not.
  [[nodiscard]] std::vector<int> stages_apart(std::size_t unit) const;
  /// Adds what a rank allocates for these tensors at the start.
  void count(Numerics const& numerics, bool ranks_share_memory, MemoryUse& use) const;
};

/// A model's one or two classes, of which the first is never that of experts. `host_of_rank`
/// matters only if the options shard by host.
/// @throws UsageError if the options cannot work on these ranks.
std::vector<TensorClass> classes_of(ModelInfo const& model, std::vector<UnitSpec> const& units,
                                    MeshRoles const& roles,
                                    std::span<std::uint64_t const> host_of_rank,
                                    Numerics const& numerics, ShardingOptions options);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/fsdp/tensor_class.ipp>
#endif
