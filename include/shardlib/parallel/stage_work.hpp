#pragma once

#include <shardlib/core/shape.hpp>

#include <cstddef>
#include <span>

namespace shardlib {

/// An activation or its gradient on the way between two stages. It lies in the placement's memory,
/// aligned for any dtype.
struct StageMessage {
  void* data = nullptr;   ///< Null where there is no such message.
  std::size_t bytes = 0;  ///< As many as both ends have declared.

  /// The same memory as elements.
  template <class T>
  [[nodiscard]] std::span<T> as() const {
    return {static_cast<T*>(data), bytes / sizeof(T)};
  }
};

/// What a pipeline gives its engine for one action. The messages are valid for work that is queued
/// on the run's stream during the call. The first stage has no input, and the last has no output.
struct StageWork {
  int stage = 0;          ///< From 0.
  Index micro_batch = 0;  ///< Its number in this run, from 0.
  /// Where to keep the activations for the backward: below the schedule's `slots(stage)`, and 0 in
  /// a run of forwards only.
  int slot = 0;

  /// The output of the stage before. The backward gets the same memory, as the forward left it.
  StageMessage input{};
  /// The forward writes this.
  StageMessage output{};
  /// The backward reads this, and may overwrite it.
  StageMessage output_gradient{};
  /// The backward writes this.
  StageMessage input_gradient{};
};

}  // namespace shardlib
