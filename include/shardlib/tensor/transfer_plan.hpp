#pragma once

#include <shardlib/tensor/layout.hpp>

#include <span>
#include <vector>

// Note [Transfers]
// A plan is a pure function of two layouts, and each rank makes only its own part of it. Every box
// of the destination is cut where the source's boxes meet it. A rank that holds such a part copies
// it. Otherwise one of its holders sends it, and the replicas take turns at that.
//
// All that one rank sends to another is one message, whatever the tensors. Both ends list its boxes
// in the same order, so it needs no header. Each box travels in row-major order, in the narrower of
// the two dtypes, padded to 8 bytes so that a window of a message never splits an element.
//
// In step s, rank r sends to rank r + s while it receives from rank r - s. No two ranks then send
// to one at once, and since all take the steps in one order, none can deadlock. A rank skips the
// steps in which it has nothing to do.

namespace shardlib::detail {

/// One rank's part in moving each of some tensors into the one at its position in another list.
/// See Note [Transfers].
class TransferPlan {
 public:
  /// Tensors that share both layouts and their dtype on the way, and so all their routes.
  struct Batch {
    std::vector<std::size_t> tensors;
    DType wire;
  };

  /// A box that moves, in each tensor of a batch.
  struct Route {
    Box box;
    std::uint32_t batch;
    /// Positions among the sender's and the receiver's pieces of the tensor.
    std::uint32_t from_piece;
    std::uint32_t to_piece;
  };

  struct Message {
    std::vector<Route> routes{};
    std::size_t bytes = 0;
  };

  struct Step {
    int to;
    Message sent;
    int from;
    Message received;
  };

  TransferPlan() = default;

  /// It reads the layouts, dtypes and names, and no piece. Tensors must share layouts in the same
  /// way on every rank.
  /// @throws ShapeError unless the source's primary boxes hold once each element that this rank
  /// asks for. Other ranks do not learn of that.
  TransferPlan(std::span<LaidOutTensor const> from, std::span<LaidOutTensor const> to, int rank,
               int ranks);

  [[nodiscard]] std::span<Batch const> batches() const { return batches_; }
  /// What this rank copies within its own memory.
  [[nodiscard]] Message const& local() const { return local_; }
  [[nodiscard]] std::span<Step const> steps() const { return steps_; }

  /// The bytes that a box takes up in a message.
  static std::size_t padded_bytes(Box const& box, DType wire) {
    return round_up<std::size_t>(bytes_of(box.numel(), wire), 8);
  }

 private:
  std::vector<Batch> batches_;
  Message local_;
  std::vector<Step> steps_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/tensor/transfer_plan.ipp>
#endif
