#include <shardlib/comm/launch.hpp>

#include "gpt/app/program.hpp"
#include "gpt/cpu/learner.hpp"
#include "gpt/train/loop.hpp"

int main(int argc, char** argv) {
  return gpt::run_program(argc, argv, gpt::Hardware::cpu, [](gpt::Job const& job) {
    gpt::Options const& options = job.options;
    sl::LaunchOptions const launch{
        .ranks_as = options.ranks_are_processes ? sl::RanksAs::processes : sl::RanksAs::threads,
        .timeout = options.timeout};
    sl::launch(options.ranks, launch, [&](sl::Group<>& world) {
      gpt::train(job, *gpt::make_cpu_learner(world, options.learner), world);
    });
  });
}
