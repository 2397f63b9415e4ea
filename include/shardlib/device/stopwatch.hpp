#pragma once

#include <shardlib/device/cpu.hpp>

#include <chrono>
#include <string>
#include <type_traits>
#include <vector>

namespace shardlib::detail {

/// Notes when streams reach certain points.
class Stopwatch {
 public:
  virtual ~Stopwatch() = default;
  /// Returns the mark's number, counted from 0.
  virtual std::size_t mark(NativeStream stream) = 0;
  /// The time from the first mark to this one, which its stream must have passed.
  [[nodiscard]] virtual double microseconds_at(std::size_t mark) const = 0;
  /// Nested ranges of the calling thread, for a vendor's profiler.
  virtual void open_range(std::string const& /*name*/) {}
  virtual void close_range() {}
};

template <class Place>
struct StopwatchOf {
  static_assert(!std::is_same_v<Place, Place>,
                "shardlib: to trace GPUs, include <shardlib/device/cuda_stopwatch.hpp>");
};

template <>
struct StopwatchOf<Cpu> final : Stopwatch {
  std::size_t mark(NativeStream /*stream*/) override {
    marks.push_back(std::chrono::steady_clock::now());
    return marks.size() - 1;
  }

  [[nodiscard]] double microseconds_at(std::size_t mark) const override {
    return std::chrono::duration<double, std::micro>{marks[mark] - marks.front()}.count();
  }

  std::vector<std::chrono::steady_clock::time_point> marks;
};

}  // namespace shardlib::detail
