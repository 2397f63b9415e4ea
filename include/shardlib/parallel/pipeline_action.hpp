#pragma once

#include <shardlib/core/pass.hpp>
#include <shardlib/core/shape.hpp>
#include <shardlib/core/text.hpp>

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
  friend std::string to_string(PipelineAction const& action) {
    return detail::concat(action.pass == Pass::forward ? "the forward" : "the backward",
                          " of stage ", action.stage, " for micro-batch ", action.micro_batch);
  }
};

/// A list of actions for each place.
using PipelineActions = std::vector<std::vector<PipelineAction>>;

}  // namespace shardlib
