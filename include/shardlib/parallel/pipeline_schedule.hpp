#pragma once

#include <shardlib/parallel/pipeline_action.hpp>

#include <string>
#include <vector>

namespace shardlib {

/// The order in which each place runs its actions. It is plain data that has been checked, and
/// needs no ranks. A step with fewer micro-batches leaves out the actions of the later ones.
class PipelineSchedule {
 public:
  /// Takes a list for each place, and checks them.
  /// @throws UsageError that names the actions, if one is missing, repeated, out of range or at
  /// another stage's place, or if places would wait for each other.
  PipelineSchedule(PipelineShape const& shape, PipelineActions actions);

  /// As it was given.
  [[nodiscard]] PipelineShape const& shape() const { return shape_; }
  /// What each place runs, in order.
  [[nodiscard]] PipelineActions const& actions() const { return actions_; }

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
  void assign_slots();

  PipelineShape shape_;
  PipelineActions actions_;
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

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/parallel/pipeline_schedule.ipp>
#endif
