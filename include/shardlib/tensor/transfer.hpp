#pragma once

#include <shardlib/device/loops.hpp>
#include <shardlib/kernels/plane_copy.hpp>
#include <shardlib/tensor/holdings.hpp>

#include <memory>

namespace shardlib {

/// Every rank gives the same options.
struct MoveOptions {
  /// The most memory that a rank takes for values, beside the source and the destination.
  std::size_t staging_bytes = std::size_t{64} << 20;
};

/// What one run of a transfer does on this rank. Values count in the dtype that they travel in.
struct TransferCost {
  std::size_t sent_bytes = 0;      ///< What it sends to other ranks.
  std::size_t received_bytes = 0;  ///< What it receives from other ranks.
  std::size_t local_bytes = 0;     ///< What it copies within its own memory.
  std::size_t staging_bytes = 0;   ///< The memory that it has allocated for messages.
};

namespace detail {

/// A transfer, but for its placement.
class ErasedTransfer {
 public:
  ErasedTransfer(AnyGroup const& group, Holdings const& from, Holdings const& to,
                 MoveOptions const& options, void (*kernel)(PlaneCopy const&, NativeStream));

  void run(NativeStream stream);
  [[nodiscard]] TransferCost cost() const;

 private:
  struct Parts;
  std::shared_ptr<Parts> parts_;
};

}  // namespace detail

/// Copies tensors from one layout to another. It is planned once, and can then run any number of
/// times with no planning and no allocation.
///
/// Each tensor of the destination is filled from the source's tensor of the same name, and floating
/// dtypes convert. The source may have more tensors. The ranks that hold the two ends may be the
/// same, overlap or be apart, and ranks may list different tensors. Replicas in the source must be
/// equal, because any of them may be read.
///
/// Copies are the same transfer. On GPUs, nvcc must compile the file that makes one, with
/// `cuda_loops.cuh`.
template <class Place = Cpu>
class Transfer {
 public:
  /// Collective over `group`, which has all ranks of both ends. An error on any rank is thrown on
  /// all.
  /// @throws UsageError if the source lacks a name, a dtype does not convert, or the ends overlap.
  /// @throws ShapeError for a wrong shape, or unless the source holds each wanted element once.
  Transfer(Group<Place> const& group, Holdings const& from, Holdings const& to,
           MoveOptions const& options = {})
      : group_{group},
        erased_{group, from, to, options, Place::memory == Memory::device ? launch : nullptr} {}

  /// Collective. Copies the source's present values, after the work that is on `stream`, and
  /// returns when this rank's part is done.
  ///
  /// Nothing is written until all ranks have met, and a refusal on any is thrown on all. If a
  /// rank fails later, the destination's models and tensors refuse all use until they are filled
  /// again.
  /// @throws UsageError if an end is between a backward pass and its step, or has been resharded.
  void run(StreamRef<Place> stream = {}) {
    TraceSpan const span = group_.trace(Activity::communication, "transfer", {}, stream);
    erased_.run(stream.native());
  }

  /// It is known from the plan, and does not communicate.
  [[nodiscard]] TransferCost cost() const { return erased_.cost(); }

 private:
  static void launch(detail::PlaneCopy const& plane, NativeStream stream) {
    if constexpr (Place::memory == Memory::device)
      shardlib::for_each(detail::stream_from<Place>(stream), plane.rows * plane.columns, plane);
  }

  Group<Place> group_;
  detail::ErasedTransfer erased_;
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/tensor/transfer.ipp>
#endif
