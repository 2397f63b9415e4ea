#pragma once

#include <shardlib/tensor/copier.hpp>
#include <shardlib/tensor/transfer_plan.hpp>

#include <span>
#include <vector>

namespace shardlib::detail {

inline constexpr std::size_t default_staging_bytes = std::size_t{4} << 20;

/// Carries out plans between the memories of a group's ranks. Over shared memory it packs straight
/// into the transport's own. Elsewhere messages pass through two buffers, a window at a time.
class Mover {
 public:
  /// Collective, with the same budget on every rank.
  Mover(AnyGroup const& group, std::size_t staging_bytes, PlaneKernel kernel = nullptr);

  /// Allocates what `run` needs for this plan, unless it has. The host may wait.
  void reserve(TransferPlan const& plan, NativeStream stream);

  /// Queues this rank's part of a plan, given the tensors that it was made from. Their pieces may
  /// have moved in memory since. Only the ranks that have a part wait for each other.
  void run(TransferPlan const& plan, std::span<LaidOutTensor const> from,
           std::span<LaidOutTensor const> to, NativeStream stream);

  /// Collective, with the same tensors on every rank. Exchanges layouts, plans, runs on the group's
  /// stream, and waits. An error of the plan is thrown on every rank, before anything is written.
  void move(std::vector<HeldTensor> from, std::vector<HeldTensor> to);

  /// For copies within this rank, which then share its staging budget.
  [[nodiscard]] Copier& copier() { return copier_; }
  /// The memory that it has allocated for messages.
  [[nodiscard]] std::size_t staging_bytes() const { return 2 * buffer_bytes_; }

 private:
  class Cursor;

  void exchange_in_windows(TransferPlan::Step const& step, Cursor& out, Cursor& in,
                           NativeStream stream);

  AnyGroup group_;
  Copier copier_;
  std::size_t window_bytes_;
  std::size_t buffer_bytes_ = 0;
  Allocation buffers_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/tensor/mover.ipp>
#endif
