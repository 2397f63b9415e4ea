#pragma once

#include <shardlib/comm/any_group.hpp>
#include <shardlib/fsdp/plan.hpp>

#include <array>
#include <vector>

namespace shardlib::detail {

/// Finds model places that differ where they must agree: in the gradient of a replicated tensor, or
/// in the weight or loss of their micro-batches. See Note [Meshes].
///
/// That is a fault of the program, which shows at once. Looking makes the host wait, so it ends
/// with the first step whose gradients are finite and not all zero.
class ReplicaCheck {
 public:
  /// `model` has the ranks of one data place. The plan must outlive this. Reads wait for the stream
  /// of `world`.
  ReplicaCheck(AnyGroup world, AnyGroup model, ShardingPlan const& plan);

  [[nodiscard]] bool is_done() const { return is_done_; }

  /// Takes in a unit's whole gradients.
  void note(std::size_t unit, void const* gradients);

  /// Collective. `totals` is in the placement's memory.
  /// @throws UsageError on every rank, with the tensor and the axis.
  void require_agreement(Totals const* totals);

  void clear();

 private:
  /// Sums of a gradient's elements under random signs. Those of two gradients differ by about as
  /// much as the gradients do, so only these travel.
  struct Sketch {
    std::array<double, 4> sums{};
    double squares = 0;
  };

  struct Replica {
    std::size_t unit;
    FlatLayout::Entry const* entry;
    /// The model axes along which its gradients are to be equal.
    std::vector<std::size_t> axes;
  };

  void compare(std::span<std::vector<Sketch> const> places) const;

  AnyGroup world_;
  AnyGroup model_;
  MeshShape grid_;
  DType dtype_;
  std::vector<Replica> replicas_;
  std::vector<Sketch> sketches_;
  bool is_done_ = false;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/fsdp/replica_check.ipp>
#endif
