#include <shardlib/comm/nccl.hpp>
#include <shardlib/device/cuda_loops.cuh>

#include <stdexcept>

#include "device/mixed.hpp"

namespace test {

std::vector<float> nvcc_after_one_step(sl::Group<> const& world) { return after_one_step(world); }

void nvcc_check_step_on_gpu(std::vector<float> const& expected) {
  sl::launch_cuda(1, [&](sl::Group<sl::Cuda>& world) {
    if (after_one_step(world) != expected) throw std::logic_error{"the GPU's result differs"};
  });
}

}  // namespace test
