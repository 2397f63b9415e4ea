#pragma once

#include <shardlib/comm/launch.hpp>

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <iostream>
#include <string>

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

/// A `main` that starts two processes and calls `add_benchmarks(Group<>&, Ranks const&)` in each.
/// Whatever that returns lives until the benchmarks have run.
template <class AddBenchmarks>
int run_on_two_ranks(int argc, char** argv, AddBenchmarks add_benchmarks) try {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  sl::launch(2, {.ranks_as = sl::RanksAs::processes}, [&](sl::Group<>& world) {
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
    std::cout.flush();
  });
  return 0;
} catch (sl::Error const& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

}  // namespace bench
