#include <shardlib/comm/launch.hpp>

#include "support/harness.hpp"

namespace test {
namespace {

void run(int ranks, sl::LaunchOptions options, std::function<void(Group&)> const& body) {
  CAPTURE(ranks);
  options.timeout = std::chrono::seconds{60};
  sl::launch(ranks, options, [&](Group& world) {
    if (options.ranks_as == sl::RanksAs::threads) return body(world);
    reporting_failed_checks([&] { body(world); });
  });
}

}  // namespace

bool is_inside_backend() { return false; }

std::vector<int> rank_counts() { return {1, 2, 3, 5, 8}; }

void once_on_ranks(int ranks, std::function<void(Group&)> const& body) { run(ranks, {}, body); }

void on_ranks(int ranks, std::function<void(Group&)> const& body) {
  once_on_ranks(ranks, body);
  run(ranks, {.ranks_as = sl::RanksAs::processes}, body);
  run(ranks, {.zero_copy = false, .chunk_bytes = 1000}, body);
}

}  // namespace test
