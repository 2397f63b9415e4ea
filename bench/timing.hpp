#pragma once

#include <benchmark/benchmark.h>

#include <cstdio>
#include <numeric>
#include <string>
#include <vector>

#include "ranks.hpp"

// Runs Google Benchmark on every rank of a job at once. Iterations are fixed, so that the ranks
// make the same calls, and only rank 0 reports.

namespace bench {

/// Times `work` once an iteration, from a barrier and after `prepare`, which is not timed. The
/// counter `median_ms` is the slowest rank's median, leaving out the first `warmups`. It
/// returns this rank's seconds in all of those that count.
template <class Work, class Prepare>
double time_together(benchmark::State& state, Ranks const& ranks, int warmups, Work const& work,
                     Prepare const& prepare) {
  auto const once = [&] {
    prepare();
    return seconds_from_barrier(ranks, work);
  };
  for (int i = 0; i < warmups; ++i) once();
  std::vector<double> seconds;
  seconds.reserve(static_cast<std::size_t>(state.max_iterations));
  while (state.KeepRunning()) state.SetIterationTime(seconds.emplace_back(once()));
  state.counters["median_ms"] = slowest_median_ms(ranks, seconds);
  return std::reduce(seconds.begin(), seconds.end());
}

template <class Work>
double time_together(benchmark::State& state, Ranks const& ranks, int warmups, Work const& work) {
  return time_together(state, ranks, warmups, work, [] {});
}

template <class Body>
void add(std::string const& name, int iterations, Body const& body) {
  benchmark::RegisterBenchmark(name.c_str(), body)
      ->Iterations(iterations)
      ->UseManualTime()
      ->Unit(benchmark::kMillisecond);
}

inline void run_all(Ranks const& ranks) {
  struct Silence final : benchmark::BenchmarkReporter {
    bool ReportContext(Context const& /*context*/) override { return true; }
    void ReportRuns(std::vector<Run> const& /*runs*/) override {}
  } silence;
  ranks.is_first ? benchmark::RunSpecifiedBenchmarks()
                 : benchmark::RunSpecifiedBenchmarks(&silence);
}

}  // namespace bench
