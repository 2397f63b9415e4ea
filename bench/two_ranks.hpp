#pragma once

#include <shardlib/comm/launch.hpp>

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <iostream>
#include <string>

#include "../examples/common/exit_status.hpp"
#include "timing.hpp"

namespace bench {

/// This process's memory, counting a page that two ranks share as half.
inline double proportional_mib() {
  std::ifstream file{"/proc/self/smaps_rollup"};
  std::string word;
  while (file >> word && word != "Pss:") {
  }
  double kibibytes = 0;
  file >> kibibytes;
  return kibibytes / 1024;
}

/// The limit: what each rank can read plus write while all do, as the counter `bytes` over the
/// time. Adding to memory in place is the fastest such loop, since no line is fetched only to be
/// overwritten.
inline void add_streaming(Ranks const& ranks) {
  add("streaming", 15, [&ranks](benchmark::State& state) {
    constexpr sl::Index count = 1 << 25;
    constexpr sl::Index stride = count + 1040;  // so that the four arrays use different cache sets

    sl::Buffer<float> const memory{4 * stride, {}};
    std::ranges::fill(memory, 0.0F);
    time_together(state, ranks, 2, [values = memory.data()] {
      for (sl::Index i = 0; i < count; ++i) {
        for (sl::Index array = 0; array < 4; ++array) values[array * stride + i] += 1;
      }
    });
    state.counters["bytes"] = 2.0 * 4 * count * sizeof(float);
  });
}

/// Calls `add_benchmarks(Group<>&, Ranks const&)`, and runs them. Whatever that returns lives until
/// they have run.
template <class AddBenchmarks>
void run_on(sl::Group<>& world, AddBenchmarks add_benchmarks) {
  Ranks const ranks{
      world.rank() == 0, [&] { world.barrier(); },
      [&](double value) { return std::ranges::max(world.host().all_gather("a figure", value)); }};
  if constexpr (std::is_void_v<decltype(add_benchmarks(world, ranks))>) {
    add_benchmarks(world, ranks);
    run_all(ranks);
  } else {
    auto const kept = add_benchmarks(world, ranks);
    run_all(ranks);
  }
  examples::require_output_written();
}

/// A `main` that calls `start_ranks`, and reports any failure.
template <class StartRanks>
int run_program(int argc, char** argv, StartRanks start_ranks) try {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  start_ranks();
  return 0;
} catch (sl::Error const& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

template <class AddBenchmarks>
void run_on_processes(int ranks, AddBenchmarks add_benchmarks) {
  sl::launch(ranks, {.ranks_as = sl::RanksAs::processes},
             [&](sl::Group<>& world) { run_on(world, add_benchmarks); });
}

template <class AddBenchmarks>
int run_on_two_ranks(int argc, char** argv, AddBenchmarks add_benchmarks) {
  return run_program(argc, argv, [&] { run_on_processes(2, add_benchmarks); });
}

}  // namespace bench
