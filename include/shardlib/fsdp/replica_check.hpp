#pragma once

#include <shardlib/comm/any_group.hpp>
#include <shardlib/fsdp/plan.hpp>
#include <shardlib/tensor/source_status.hpp>

#include <array>
#include <vector>

namespace shardlib::detail {

/// Finds model places that differ where they must agree: in the gradient of a replicated tensor, or
/// in the weight or loss of their micro-batches. See Note [Meshes].
///
/// That is a fault of the program, which shows as soon as a tensor has a gradient. Looking makes
/// the host wait, so a tensor is looked at only in its steps 1, 2, 4, 8 and so on, and only until
/// its gradient has been finite and not all zero.
class ReplicaCheck {
 public:
  /// `model` has the ranks of one data place and stage, which form `grid`. The plan and the status
  /// must outlive this. Reads wait for the stream of `world`.
  ReplicaCheck(AnyGroup world, AnyGroup model, MeshShape grid, ShardingPlan const& plan,
               SourceStatus& status);

  /// Chooses what to look at in this step, alike on every rank.
  void begin_step();

  /// Takes in a unit's whole gradients, from each of so many sources.
  void note(std::size_t unit, void const* gradients, int sources);

  /// Collective. `totals` is in the placement's memory.
  /// @throws UsageError on every rank, with the tensor and the axis.
  void require_agreement(Totals const* totals);

 private:
  /// Sums of a gradient's elements under random signs. Those of two gradients differ by about as
  /// much as the gradients do, so only these travel.
  struct Sketch {
    std::array<double, 4> sums{};
    double squares = 0;
  };

  struct Replica {
    std::size_t unit;
    FlatLayout const* layout;
    FlatLayout::Entry const* entry;
    TensorStatus const* status;
    /// The model axes along which its gradients are to be equal.
    std::vector<std::size_t> axes{};
    /// The steps in which it was not frozen.
    std::uint64_t steps = 0;
    bool is_due = false;
    bool is_proven = false;
  };

  void take_in(Sketch& sketch, void const* gradient, Range range) const;
  void compare(std::span<std::vector<Sketch> const> places) const;

  AnyGroup world_;
  AnyGroup model_;
  MeshShape grid_;
  DType dtype_;
  std::vector<Replica> replicas_;
  std::vector<Sketch> sketches_;
  bool are_totals_proven_ = false;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/fsdp/replica_check.ipp>
#endif
