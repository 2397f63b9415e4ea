#pragma once

#include <shardlib/core/error.hpp>
#include <shardlib/parallel/pipeline_plan.hpp>
#include <shardlib/parallel/pipeline_simulation.hpp>

#include <algorithm>
#include <utility>

namespace shardlib {

SHARDLIB_BODY std::size_t pipeline_bytes(PipelineSchedule const& schedule, int place,
                                         std::size_t capacity) {
  return detail::PipelinePlan{schedule, place, capacity}.bytes;
}

SHARDLIB_BODY detail::PipelinePlan::PipelinePlan(PipelineSchedule const& schedule, int place,
                                                 std::size_t capacity)
    : buffer_of{schedule.shape()} {
  PipelineShape const& shape = schedule.shape();
  if (place < 0 || place >= shape.places)
    throw UsageError("the schedule has no place ", place, ". Use 0 to ", shape.places - 1, '.');
  program = std::move(quickest_programs(schedule)[place]);
  NumberPool pool;
  for (auto const& [action, sent, received] : program) {
    if (received) buffer_of[*received] = pool.take();
    if (sent) pool.give_back(buffer_of[*sent]);
    if (!action) continue;
    auto const [pass, stage, micro_batch] = *action;
    if (target_of(*action, shape)) buffer_of[*action] = pool.take();
    if (pass == Pass::forward) continue;
    // A backward is the last to read its stage's input, and its output's gradient.
    if (stage > 0) pool.give_back(buffer_of[{Pass::forward, stage - 1, micro_batch}]);
    if (stage + 1 < shape.stages) pool.give_back(buffer_of[{pass, stage + 1, micro_batch}]);
  }
  // A run of forwards only has an input and an output.
  int const buffers = std::max(pool.count(), shape.stages > 1 ? 2 : 0);
  constexpr Index alignment = 256;
  Index const lines = ceil_div(Shape{static_cast<Index>(capacity)}.numel(), alignment);
  pitch = static_cast<std::size_t>(lines * alignment);
  bytes = static_cast<std::size_t>(Shape{buffers, lines, alignment}.numel());
}

}  // namespace shardlib
