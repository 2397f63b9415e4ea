#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <vector>

// Times work on every rank of a job at once.

namespace bench {

/// What timing needs of a job, whether it is shardlib's or MPI's.
struct Ranks {
  bool is_first;
  std::function<void()> barrier;
  std::function<double(double)> largest;
};

template <class Work>
double seconds_from_barrier(Ranks const& ranks, Work const& work) {
  ranks.barrier();
  auto const start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>{std::chrono::steady_clock::now() - start}.count();
}

inline double slowest_median_ms(Ranks const& ranks, std::vector<double> seconds) {
  std::ranges::sort(seconds);
  return ranks.largest(1e3 * seconds[seconds.size() / 2]);
}

}  // namespace bench
