#pragma once

#include <shardlib/device/cuda.hpp>

#include <cub/device/device_reduce.cuh>
#include <cuda/std/functional>
#include <cuda_runtime.h>
#include <thrust/iterator/counting_iterator.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>

// The only header that launches kernels. Include it in each nvcc file that computes on `Cuda`.

namespace shardlib::detail {
inline namespace on_cub {

inline constexpr int threads_per_block = 256;

// cub::DeviceFor would inline four copies of the function, which doubles the time to compile it.
template <class Function>
__global__ void __launch_bounds__(threads_per_block) each_thread(Index threads, Function function) {
  Index const thread = Index{blockIdx.x} * threads_per_block + threadIdx.x;
  if (thread < threads) function(thread);
}

struct CubGrid {
  template <class Function>
  static void for_each(cudaStream_t stream, Index threads, Function function) {
    if (threads <= 0) return;
    // The cap is past the largest grid, so that the runtime refuses it and nothing wraps around.
    auto const blocks = static_cast<unsigned>(
        std::min(ceil_div<Index>(threads, threads_per_block), Index{1} << 31));
    std::array<void*, 2> arguments{&threads, &function};
    check_cuda(cudaLaunchKernel(each_thread<Function>, blocks, threads_per_block, arguments.data(),
                                0, stream),
               "cudaLaunchKernel");
  }

  template <class Function>
  static std::size_t sum_scratch_bytes(Index threads, Function const& function) {
    return reduce(nullptr, threads, function, nullptr, {});
  }

  template <class Function>
  static void sum(cudaStream_t stream, Index threads, Function const& function, ExactSum* sum,
                  std::span<std::byte> scratch) {
    reduce(stream, threads, function, sum, scratch);
  }

 private:
  /// Without scratch, CUB only says how much it needs, which is never zero.
  template <class Function>
  static std::size_t reduce(cudaStream_t stream, Index threads, Function const& function,
                            ExactSum* sum, std::span<std::byte> scratch) {
    std::size_t bytes = scratch.size();
    check_cuda(cub::DeviceReduce::TransformReduce(
                   scratch.data(), bytes, thrust::counting_iterator<Index>{0}, sum, threads,
                   cuda::std::plus<>{}, function, ExactSum{}, stream),
               "cub::DeviceReduce::TransformReduce");
    return bytes;
  }
};

}  // namespace on_cub

template <>
struct KernelLauncher<Cuda> : CubGrid {};

}  // namespace shardlib::detail
