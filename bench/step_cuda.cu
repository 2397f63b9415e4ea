// The workloads of step.cpp and optimizer.cpp on one GPU. It prints one line of JSON.

#include <shardlib/comm/nccl.hpp>
#include <shardlib/device/cuda_loops.cuh>
#include <shardlib/optim/adamw.hpp>

#include <cmath>
#include <cstdio>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "gpt2_shapes.hpp"
#include "ranks.hpp"

namespace {

// A GPU's clock takes a while to rise. peers/common.py has the same counts.
constexpr int warmups = 20;
constexpr int runs = 50;

/// By the host's clock, from an idle GPU, so that launching counts. `work` waits for its own end.
template <class Work, class Prepare>
double median_ms(sl::Group<sl::Cuda> const& world, Work const& work, Prepare const& prepare) {
  bench::Ranks const alone{true, [&] { world.synchronize(world.stream()); },
                           [](double value) { return value; }};
  std::vector<double> seconds;
  for (int run = -warmups; run < runs; ++run) {
    prepare();
    double const taken = bench::seconds_from_barrier(alone, work);
    if (run >= 0) seconds.push_back(taken);
  }
  return bench::slowest_median_ms(alone, seconds);
}

void time_workloads(sl::Group<sl::Cuda> const& world, sl::Model<> const& model) {
  bench::ShardedGpt2On<sl::Cuda> fsdp{
      world, model, sl::wrap::ByKind{"Block"}, {.overwrites_gradients = true}};
  sl::AdamW adamw{fsdp, {.lr = 1e-4}};
  sl::StepReport report{};
  auto const pass = [&] { bench::pass_without_maths(fsdp, world.stream()); };
  auto const update = [&] { report = sl::step(adamw, sl::Clip<sl::L2>{1}, world.stream()).read(); };

  double const step_ms = median_ms(world, [&] { pass(), update(); }, [] {});
  // The reductions run on another stream, and belong to the pass.
  auto const whole_pass = [&] { pass(), fsdp.begin_access(world.stream()); };
  double const optimizer_ms = median_ms(world, update, whole_pass);

  if (report.updates != 2 * (warmups + runs)) throw std::logic_error{"a step was skipped"};
  double const norm = bench::every_gradient * std::sqrt(static_cast<double>(model.numel()));
  if (std::abs(report.grad_norm / norm - 1) > 0.01) {
    throw std::logic_error{"the norm is not that of the gradients that were written"};
  }
  std::printf("{\"step_ms\": %.4f, \"optimizer_ms\": %.4f}\n", step_ms, optimizer_ms);
  std::fflush(stdout);
}

}  // namespace

int main(int argc, char** argv) try {
  bool const is_small = argc == 2 && std::string_view{argv[1]} == "--small";
  if (argc > 1 && !is_small) throw sl::UsageError("the only flag is --small, for a tiny model.");
  sl::Model<> const model = is_small ? bench::gpt2_shapes(4, 64) : bench::gpt2_shapes();
  sl::launch_cuda(1, [&](sl::Group<sl::Cuda>& world) { time_workloads(world, model); });
} catch (sl::Error const& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
