#include <shardlib/comm/connect_cuda.hpp>
#include <shardlib/device/cuda_stopwatch.hpp>

#include "gpt/app/program.hpp"
#include "gpt/cuda/device.cuh"
#include "gpt/train/loop.hpp"
#include "gpt/train/sharded_learner.hpp"

int main(int argc, char** argv) {
  return gpt::run_program(argc, argv, gpt::Hardware::gpu, [](gpt::Job const& job) {
    gpt::Options const& options = job.options;
    sl::NcclOptions const nccl{.timeout = options.timeout, .share_device = options.shares_gpu};
    auto const run = [&](sl::Group<sl::Cuda>& world) {
      gpt::train(job, *gpt::make_learner<gpt::CudaDevice>(world, options.learner), world);
    };
    options.ranks ? sl::launch_cuda(*options.ranks, nccl, run) : sl::connect_cuda(nccl, run);
  });
}
