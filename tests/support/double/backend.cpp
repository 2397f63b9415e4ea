#include <shardlib/comm/nccl.hpp>

#include "cuda_double/control.hpp"
#include "support/cuda/rank_limit.hpp"
#include "support/harness.hpp"

namespace test {
namespace {

using cuda_double::Schedule;

void run(int ranks, char const* schedule, sl::NcclOptions options,
         std::function<void(Group&)> const& prepare, std::function<void(Group&)> const& body) {
  stop_if_over_rank_limit(ranks);
  CAPTURE(ranks);
  INFO("schedule: " << std::string{schedule});
  options.timeout = std::chrono::seconds{30};
  sl::launch_cuda(ranks, options, [&](Group& world) {
    prepare(world);
    reporting_failed_checks([&] { body(world); });
  });
}

auto use(Schedule schedule, int seed = 0) {
  return [=](Group& world) { cuda_double::set_schedule(schedule, seed * 16 + world.rank()); };
}

}  // namespace

bool is_inside_backend() { return cuda_double::inside_double(); }

std::vector<int> rank_counts() { return {1, 2, 3, 4}; }

void once_on_ranks(int ranks, std::function<void(Group&)> const& body) {
  run(ranks, "lazy", {}, use(Schedule::lazy), body);
}

void on_ranks(int ranks, std::function<void(Group&)> const& body) {
  once_on_ranks(ranks, body);
  run(ranks, "eager", {.check_calls = true}, use(Schedule::eager), body);
  run(ranks, "random", {.chunk_bytes = 1000}, use(Schedule::random, ranks), body);
  auto const starve_side = [](Group& world) { cuda_double::starve(world.side_stream().get()); };
  run(ranks, "the side stream starved", {}, starve_side, body);
  auto const starve_main = [](Group& world) { cuda_double::starve(world.stream().get()); };
  run(ranks, "the group's stream starved", {}, starve_main, body);
}

}  // namespace test
