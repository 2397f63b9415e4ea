#pragma once

#include <shardlib/device/cuda.hpp>

#include <cub/device/device_for.cuh>
#include <cub/device/device_reduce.cuh>
#include <cuda/std/functional>
#include <thrust/iterator/counting_iterator.h>

#include <cstddef>
#include <span>

// The only header that launches kernels. Include it in each nvcc file that computes on `Cuda`.

namespace shardlib::detail {
inline namespace on_cub {

struct CubGrid {
  template <class Function>
  static void for_each(cudaStream_t stream, Index threads, Function const& function) {
    check_cuda(cub::DeviceFor::Bulk(threads, function, stream), "cub::DeviceFor::Bulk");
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
