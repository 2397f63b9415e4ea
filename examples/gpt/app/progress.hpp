#pragma once

#include <shardlib/core/config.hpp>

#include <chrono>

namespace gpt {

/// Shows how training goes: a bar on a terminal, and elsewhere a line for each tenth of the run.
class Progress {
 public:
  /// `done` steps were taken by earlier runs.
  Progress(sl::Index done, sl::Index steps, sl::Index tokens_per_step);

  /// `step` counts from 1.
  void update(sl::Index step, double loss);

  /// Clears any bar, so that a message can take its line.
  static void erase();

 private:
  using Clock = std::chrono::steady_clock;

  sl::Index done_;
  sl::Index steps_;
  sl::Index tokens_per_step_;
  bool is_terminal_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point last_drawn_{};
};

}  // namespace gpt
