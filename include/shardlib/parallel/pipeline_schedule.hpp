#pragma once

#include <shardlib/core/pass.hpp>
#include <shardlib/core/shape.hpp>

#include <optional>
#include <span>
#include <string>
#include <vector>

namespace shardlib {

/// What a schedule is made for. Stage s lies at place s mod `places` of the pipeline's axis.
struct PipelineShape {
  int places = 1;           ///< The ranks along the axis.
  int stages = 1;           ///< At least one for each place.
  Index micro_batches = 1;  ///< Those that pass through one line of ranks in a step. It may be 0.

  /// True if all three are equal.
  friend bool operator==(PipelineShape const&, PipelineShape const&) = default;
};

/// One pass of one stage over one micro-batch.
struct PipelineAction {
  Pass pass = Pass::forward;  ///< Which of its two passes.
  int stage = 0;              ///< From 0.
  Index micro_batch = 0;      ///< From 0.

  /// True if all three are equal.
  friend bool operator==(PipelineAction const&, PipelineAction const&) = default;
  /// As in "the forward of stage 1 for micro-batch 3".
  friend std::string to_string(PipelineAction const& action);
};

/// The order in which each place runs its actions. It is plain data that has been checked, and
/// needs no ranks. A step with fewer micro-batches leaves out the actions of the later ones.
class PipelineSchedule {
 public:
  /// Takes a list for each place, and checks them.
  /// @throws UsageError that names the actions, if one is missing, repeated, out of range or at
  /// another stage's place, or if places would wait for each other.
  PipelineSchedule(PipelineShape const& shape, std::vector<std::vector<PipelineAction>> actions);

  /// As it was given.
  [[nodiscard]] PipelineShape const& shape() const { return shape_; }
  /// What a place runs, in order.
  [[nodiscard]] std::span<PipelineAction const> actions(int place) const;

  /// The most micro-batches that have had their forward at this stage and await their backward. An
  /// engine keeps as many sets of the stage's activations.
  [[nodiscard]] int slots(int stage) const;
  /// Which of those sets a micro-batch has, from its forward to its backward.
  [[nodiscard]] int slot(int stage, Index micro_batch) const;

  /// Whether every stage runs its backwards in rising order of micro-batch, as the stock schedules
  /// do. Gradients are added in that order, so the same bits on any mesh need it.
  [[nodiscard]] bool has_rising_backwards() const;

  /// A line for each action. Equal schedules give equal texts.
  [[nodiscard]] std::string describe() const;

 private:
  void require_each_action_once() const;
  void require_no_deadlock() const;
  void assign_slots();

  PipelineShape shape_;
  std::vector<std::vector<PipelineAction>> actions_;
  std::vector<int> slots_;
  /// By stage, and then by micro-batch.
  std::vector<int> slot_of_;
};

/// All forwards, and then all backwards. Every stage keeps every micro-batch alive.
[[nodiscard]] PipelineSchedule gpipe(PipelineShape const& shape);

/// Each place runs a few forwards ahead, and then a forward and a backward in turn. With one stage
/// at each of p places, stage s keeps at most p - s micro-batches alive. One place keeps one.
[[nodiscard]] PipelineSchedule one_f_one_b(PipelineShape const& shape);

/// 1F1B for v stages at each place, which then idles 1/v as long. Places run further ahead than
/// under `one_f_one_b`, so that no message holds one up. With v = 1, or one place, the two are
/// equal.
[[nodiscard]] PipelineSchedule interleaved_one_f_one_b(PipelineShape const& shape);

namespace detail {

/// The action whose result this one takes: a neighbour's, or at the last stage its own forward.
std::optional<PipelineAction> source_of(PipelineAction const& action, PipelineShape const& shape);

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

}  // namespace detail
}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/parallel/pipeline_schedule.ipp>
#endif
