#pragma once

#include <shardlib/device/stopwatch.hpp>

namespace shardlib::detail {

SHARDLIB_BODY std::size_t StopwatchOf<Cpu>::mark(NativeStream /*stream*/) {
  marks.push_back(std::chrono::steady_clock::now());
  return marks.size() - 1;
}

SHARDLIB_BODY double StopwatchOf<Cpu>::microseconds_at(std::size_t mark) const {
  return std::chrono::duration<double, std::micro>{marks[mark] - marks.front()}.count();
}

}  // namespace shardlib::detail
