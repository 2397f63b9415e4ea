#pragma once

#include <shardlib/comm/connect.hpp>
#include <shardlib/comm/launch.hpp>
#include <shardlib/comm/threads.hpp>

#include "lm/app/program.hpp"
#include "lm/train/loop.hpp"

namespace lm {

/// The `main` of a trainer on CPUs. The model's namespace has its `make_cpu_learner`.
template <class Model>
int train_on_cpus(int argc, char const* const* argv) {
  Model model;
  return run_program(argc, argv, Hardware::cpu, model, [&model](Job const& job) {
    Options const& options = job.options;
    auto const run = [&](sl::Group<>& ranks) {
      sl::Group<> const world = sl::with_threads(ranks, options.learner.threads);
      train(job, world, [&](LearnerOptions const& settled) {
        return make_cpu_learner(world, model.config, settled);
      });
    };
    if (!options.ranks) return sl::connect({options.timeout, options.forces_mpi}, run);
    auto const kind = options.ranks_are_processes ? sl::RanksAs::processes : sl::RanksAs::threads;
    sl::launch(*options.ranks, {kind, options.timeout}, run);
  });
}

}  // namespace lm
