// shardlib's collectives on CPUs. For `--transport mpi`, start it with mpirun.

#include <shardlib/comm/connect.hpp>
#include <shardlib/comm/launch.hpp>

#include "group_sweep.hpp"

int main(int argc, char** argv) {
  return bench::run_sweep(argc, argv, [](bench::SweepFlags const& flags) {
    using bench::Transport;
    auto const run = [&](sl::Group<>& world) { bench::sweep(world, flags); };
    if (flags.transport == Transport::nccl)
      throw sl::UsageError("for NCCL, run collectives_cuda_bench.");
    if (flags.transport == Transport::mpi) return sl::connect({.force_mpi = true}, run);
    sl::launch(flags.ranks,
               {.ranks_as = sl::RanksAs::processes, .zero_copy = flags.transport == Transport::shm},
               run);
  });
}
