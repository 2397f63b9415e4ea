#include <shardlib/optim/sgd.hpp>

#include <string>

#include "cuda_double/control.hpp"
#include "support/toy_engine.hpp"

// On the double only, in its virtual time.

namespace {

struct SimulatedStep {
  sl::ShardingOptions options{};
  /// What a unit's two bf16 gathers and one fp32 reduction take, as a share of its compute.
  double communication = 0.8;
  /// The same for each kernel of the library, such as a reduction's cast or fold.
  double kernel = 0;
};

/// The time of a step's passes and reductions, over that of their compute.
double simulated_slowdown(test::Group const& world, SimulatedStep const& step) {
  constexpr std::size_t units = 12;
  constexpr sl::Index elements = 4096;
  constexpr double forward_seconds = 1.0 / 3;
  sl::Model model;
  sl::wrap::Explicit wrap;
  for (std::size_t i = 0; i < units; ++i) {
    wrap.list.push_back(
        {std::to_string(i), {model.add(std::to_string(i), {elements}, sl::init::Ones{})}});
  }
  sl::FullySharded<test::Bf16, sl::Cuda> fsdp{world, model, wrap, step.options};
  test::Stream const stream = world.stream();
  cuda_double::set_collective_cost([&](std::size_t bytes) {
    return step.communication * static_cast<double>(bytes) / (elements * (2 + 2 + 4));
  });
  double const start = cuda_double::finish_time(stream.get());
  for (std::size_t unit = 1; unit <= units; ++unit)
    fsdp.forward({unit}, stream, [&](auto) { cuda_double::occupy(stream.get(), forward_seconds); });
  fsdp.begin_backward_pass({}, stream);
  cuda_double::set_durations({.kernel = step.kernel});
  for (std::size_t unit = units; unit > 0; --unit) {
    fsdp.backward({unit}, stream,
                  [&](auto, auto) { cuda_double::occupy(stream.get(), 2 * forward_seconds); });
  }
  cuda_double::set_durations({});
  fsdp.begin_access(stream);
  double const end = cuda_double::finish_time(stream.get());
  cuda_double::set_collective_cost([](std::size_t) { return 0.0; });
  return (end - start) / units;
}

}  // namespace

TEST_CASE("in simulated time, communication of 80% hides behind compute") {
  test::once_on_ranks(2, [](test::Group& world) {
    double const overlapped = simulated_slowdown(world, {});
    double const on_demand = simulated_slowdown(
        world, {{.forward_prefetch = false, .backward_prefetch = sl::BackwardPrefetch::off}});
    if (world.rank() == 0)
      MESSAGE("step / compute: " << overlapped << ", without prefetch " << on_demand);
    CHECK(overlapped < 1.15);
    CHECK(on_demand > 1.5);
  });
}

TEST_CASE("in simulated time, gathers run beside the kernels of reductions") {
  test::once_on_ranks(4, [](test::Group& world) {
    for (int const shard_ranks : {4, 2}) {
      SimulatedStep step{{.strategy = sl::Strategy::hybrid_shard, .shard_ranks = shard_ranks}, 1.6};
      double const without_kernels = simulated_slowdown(world, step);
      step.kernel = 0.1;
      double const added = simulated_slowdown(world, step) - without_kernels;
      if (world.rank() == 0) {
        MESSAGE("step / compute on " << shard_ranks << " shards: " << without_kernels + added
                                     << ", of which kernels " << added);
      }
      // The three kernels between a reduce-scatter and its all-reduce hold up the calls after it.
      CHECK(added < (shard_ranks == 4 ? 1 : 4) * step.kernel);
    }
  });
}
