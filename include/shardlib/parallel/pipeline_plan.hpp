#pragma once

#include <shardlib/parallel/pipeline_rounds.hpp>
#include <shardlib/parallel/pipeline_schedule.hpp>

#include <cstddef>
#include <vector>

namespace shardlib {

/// The buffers that a `Pipeline` allocates at a place, for messages of up to `capacity` bytes. It
/// needs no ranks.
[[nodiscard]] std::size_t pipeline_bytes(PipelineSchedule const& schedule, int place,
                                         std::size_t capacity);

namespace detail {

/// What one place does in a step, and where its messages lie.
struct PipelinePlan {
  PipelinePlan(PipelineSchedule const& schedule, int place, std::size_t capacity);

  std::vector<Instruction> program;
  /// The buffer of each message that the place writes or reads. Two of its stages share one.
  ByAction<int> buffer_of;
  /// The bytes from one buffer to the next, and those of them all.
  std::size_t pitch = 0;
  std::size_t bytes = 0;
};

}  // namespace detail
}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/parallel/pipeline_plan.ipp>
#endif
