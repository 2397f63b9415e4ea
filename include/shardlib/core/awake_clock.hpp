#pragma once

#include <shardlib/core/config.hpp>

#include <algorithm>
#include <atomic>
#include <chrono>

namespace shardlib::detail {

/// The clock of every deadline. It leaves out time in which the process was stopped, as by Ctrl-Z,
/// because the ranks that it waits for were most likely stopped with it.
///
/// A stop shows only as a long gap between two readings, so a wait reads it every 100 ms or sooner.
struct AwakeClock {
  using duration = std::chrono::nanoseconds;  // NOLINT(readability-identifier-naming)
  using time_point =
      std::chrono::time_point<AwakeClock, duration>;  // NOLINT(readability-identifier-naming)

  SHARDLIB_PROCESS_WIDE static time_point now() {
    constexpr duration::rep longest_gap = 250'000'000;
    static constinit std::atomic<duration::rep> last_reading = 0;
    static constinit std::atomic<duration::rep> awake = 0;
    auto const reading = duration{std::chrono::steady_clock::now().time_since_epoch()}.count();
    // Threads may get here out of order, and the next reading then makes up for a negative gap.
    auto const gap =
        std::clamp(reading - last_reading.exchange(reading), -longest_gap, longest_gap);
    return time_point{duration{awake += gap}};
  }
};

}  // namespace shardlib::detail
