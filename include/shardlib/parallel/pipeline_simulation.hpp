#pragma once

#include <shardlib/parallel/pipeline_rounds.hpp>
#include <shardlib/parallel/pipeline_schedule.hpp>

#include <vector>

namespace shardlib {

/// How long a pipeline's work takes, in any one unit.
struct PipelineCosts {
  double forward = 1;   ///< One stage's forward for one micro-batch.
  double backward = 2;  ///< Its backward.
  double message = 0;   ///< Moving an activation or its gradient to another place.
  /// For uneven stages: what each one's forward and backward are multiplied by.
  std::vector<double> stage_factors{};
};

/// The outcome of a simulated step, in the unit of its costs.
struct PipelineTiming {
  double duration = 0;       ///< From the start of the first action to the end of the last.
  std::vector<double> idle;  ///< By place: the part of that in which it runs no action.
};

/// A step in which each action starts as soon as its place is free and its input has come. No
/// message holds a place up, so this is the best that the schedule allows.
/// @throws UsageError if a cost is negative or not finite, or the factors are not one a stage.
[[nodiscard]] PipelineTiming simulate(PipelineSchedule const& schedule,
                                      PipelineCosts const& costs = {});

/// The same step as a `Pipeline` runs it, where each message holds both of its ends.
[[nodiscard]] PipelineTiming simulate_run(PipelineSchedule const& schedule,
                                          PipelineCosts const& costs = {});

namespace detail {

/// The programs that a `Pipeline` runs: those of the stride that is quicker at the default costs.
Programs quickest_programs(PipelineSchedule const& schedule);

}  // namespace detail
}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/parallel/pipeline_simulation.ipp>
#endif
