#pragma once

#include <shardlib/parallel/pipeline_action.hpp>

#include <optional>
#include <vector>

// Note [Pipeline rounds]
// A send may hold its rank until the peer receives, so where the two stand matters. A schedule is
// cut into rounds. In each, a place runs its next action if the input was written in an earlier
// round. Then the round's activations travel, and then its gradients. No place has more than one of
// either to send or to receive, so each of the two phases is one `exchange`.
//
// This cannot deadlock. Both ends of a message have it in the same phase of the same round, and
// every rank goes through the phases in one order. So the ranks of the earliest unfinished phase
// have nothing else to wait for. That holds too if the ranks of one place meet inside an action, if
// a short step leaves both ends of a message out, and if a lone send and a lone receive that follow
// each other become one call, since neither half of a call waits for the other. No rank is ever in
// two calls at once, so the one order of NCCL's communicators is kept.
//
// Places wait only for their peers, and not for a round to end. Under 1F1B one runs a forward while
// its neighbour runs a backward, which is harmless along a chain. An interleaved pipeline is a
// ring, where every round would last as long as a backward. So a round may also hold a forward and
// the backward that follows it, which keeps all places in step.

namespace shardlib::detail {

/// The action whose result this one takes: a neighbour's, or at the last stage its own forward.
std::optional<PipelineAction> source_of(PipelineAction const& action, PipelineShape const& shape);
/// The stage that an action sends its result to, if any.
std::optional<int> target_of(PipelineAction const& action, PipelineShape const& shape);

/// How much a place may run in one round.
enum class Stride : std::uint8_t { one_action, forward_then_backward };

/// Each round's actions, by place and then in the place's order. See Note [Pipeline rounds].
/// @throws UsageError if the schedule would deadlock.
std::vector<std::vector<PipelineAction>> rounds_of(PipelineShape const& shape,
                                                   PipelineActions const& lists, Stride stride);

/// An action, or else one call of `exchange`. A message is named by the action that wrote it.
struct Instruction {
  std::optional<PipelineAction> action{};
  std::optional<PipelineAction> sent{};
  std::optional<PipelineAction> received{};
};

/// What each place does, in order.
using Programs = std::vector<std::vector<Instruction>>;

Programs programs_of(PipelineShape const& shape, PipelineActions const& lists, Stride stride);

/// A value for each action of a shape.
template <class T>
class ByAction {
 public:
  explicit ByAction(PipelineShape const& shape, T const& first = {})
      : stages_{shape.stages}, cells_(2 * shape.micro_batches * shape.stages, Cell{first}) {}

  T& operator[](PipelineAction const& action) {
    Index const pair = action.micro_batch * stages_ + action.stage;
    return cells_[2 * pair + (action.pass == Pass::backward ? 1 : 0)].value;
  }

 private:
  /// It keeps `std::vector<bool>` away.
  struct Cell {
    T value;
  };

  int stages_;
  std::vector<Cell> cells_;
};

/// Hands out numbers from 0, and a new one only when all earlier ones are taken.
class NumberPool {
 public:
  int take() {
    if (free_.empty()) return count_++;
    int const number = free_.back();
    free_.pop_back();
    return number;
  }
  void give_back(int number) { free_.push_back(number); }
  /// The most that have been out at once.
  [[nodiscard]] int count() const { return count_; }

 private:
  std::vector<int> free_;
  int count_ = 0;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/parallel/pipeline_rounds.ipp>
#endif
