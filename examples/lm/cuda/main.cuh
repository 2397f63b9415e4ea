#pragma once

#include <shardlib/comm/connect_cuda.hpp>
#include <shardlib/device/cuda_stopwatch.hpp>

#include "lm/app/program.hpp"
#include "lm/cuda/device.cuh"
#include "lm/train/loop.hpp"
#include "lm/train/sharded_learner.hpp"

namespace lm {

/// The `main` of a trainer on GPUs.
template <class Model, template <class, class> class Engine>
int train_on_gpus(int argc, char const* const* argv) {
  Model model;
  return run_program(argc, argv, Hardware::gpu, model, [&model](Job const& job) {
    Options const& options = job.options;
    sl::NcclOptions const nccl{.timeout = options.timeout,
                               .share_device = options.shares_gpu,
                               .blocking = options.has_blocking_nccl};
    auto const run = [&](sl::Group<sl::Cuda>& world) {
      train(job, world, [&](LearnerOptions const& settled) {
        return make_learner<Engine, CudaDevice>(world, model.config, settled);
      });
    };
    options.ranks ? sl::launch_cuda(*options.ranks, nccl, run) : sl::connect_cuda(nccl, run);
  });
}

}  // namespace lm
