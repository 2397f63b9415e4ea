#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

namespace cuda_double {

using Clock = std::chrono::steady_clock;

struct Stream;

/// A point in a stream: the end of its first `position` operations.
struct Mark {
  std::shared_ptr<Stream> stream{};  ///< Null for a mark that is reached from the start.
  std::uint64_t position = 0;
  double time = 0;  ///< Virtual seconds.

  [[nodiscard]] bool reached() const;
};

using Marks = std::vector<Mark>;

/// Only an operation that needs other ranks ever answers anything but `finished`.
enum class Progress { blocked, advanced, finished };

struct Operation {
  std::function<Progress()> run{};  ///< Empty for one that only orders others.
  Marks after{};
  double seconds = 0;

  // Kept by the scheduler.
  std::uint64_t serial = 0;
  std::optional<Clock::time_point> blocked_since{};
};

struct Stream {
  int index = 0;  ///< Order of creation; negative for the implicit streams.
  int device = 0;
  bool synchronizes_with_null = false;
  bool destroyed = false;
  std::deque<Operation> pending{};
  std::uint64_t completed = 0;
  double finish_time = 0;
  /// The operations that the host's waits have covered, whatever the schedule has run.
  std::uint64_t awaited = 0;
  /// For later operations, by their end, what they follow on other streams.
  std::deque<std::pair<std::uint64_t, Marks>> followed{};

  [[nodiscard]] bool implicit() const { return index < 0; }
  [[nodiscard]] bool belongs_to(int owner) const { return implicit() || device == owner; }
};

inline bool Mark::reached() const { return !stream || stream->completed >= position; }

inline bool all_reached(Marks const& marks) {
  return std::all_of(marks.begin(), marks.end(), std::mem_fn(&Mark::reached));
}

/// Whether the host knows, from its earlier waits, that these have been reached.
inline bool all_awaited(Marks const& marks) {
  return std::ranges::all_of(marks, [](Mark const& mark) {
    return !mark.stream || mark.stream->awaited >= mark.position;
  });
}

/// Notes that the host has waited for these, and so for all that they follow.
inline void note_awaited(Marks const& marks) {
  for (Mark const& mark : marks) {
    if (!mark.stream) continue;
    mark.stream->awaited = std::max(mark.stream->awaited, mark.position);
    auto& followed = mark.stream->followed;
    while (!followed.empty() && followed.front().first <= mark.position) {
      Marks const earlier = std::move(followed.front().second);
      followed.pop_front();
      note_awaited(earlier);
    }
  }
}

inline Mark tail_of(std::shared_ptr<Stream> const& stream) {
  return {stream, stream->completed + stream->pending.size(), stream->finish_time};
}

}  // namespace cuda_double
