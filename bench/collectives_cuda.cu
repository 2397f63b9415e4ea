// shardlib's collectives over NCCL: on this host's first GPUs, or on a launcher's ranks.

#include <shardlib/comm/connect_cuda.hpp>
#include <shardlib/device/cuda_loops.cuh>

#include "group_sweep.hpp"

int main(int argc, char** argv) {
  return bench::run_sweep(argc, argv, [](bench::SweepFlags const& flags) {
    auto const run = [&](sl::Group<sl::Cuda>& world) { bench::sweep(world, flags); };
    if (sl::find_launcher().kind != sl::LauncherKind::none) return sl::connect_cuda({}, run);
    sl::launch_cuda(flags.ranks, run);
  });
}
