#include <shardlib/comm/connect.hpp>
#include <shardlib/comm/launch.hpp>
#include <shardlib/comm/threads.hpp>

#include "gpt/app/program.hpp"
#include "gpt/cpu/learner.hpp"
#include "gpt/train/loop.hpp"

int main(int argc, char** argv) {
  return gpt::run_program(argc, argv, gpt::Hardware::cpu, [](gpt::Job const& job) {
    gpt::Options const& options = job.options;
    auto const run = [&](sl::Group<>& ranks) {
      sl::Group<> const world = sl::with_threads(ranks, options.learner.threads);
      gpt::train(job, *gpt::make_cpu_learner(world, options.learner), world);
    };
    if (!options.ranks) return sl::connect({options.timeout, options.forces_mpi}, run);
    auto const kind = options.ranks_are_processes ? sl::RanksAs::processes : sl::RanksAs::threads;
    sl::launch(*options.ranks, {kind, options.timeout}, run);
  });
}
