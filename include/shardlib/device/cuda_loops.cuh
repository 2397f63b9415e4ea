#pragma once

#include <shardlib/device/cuda.hpp>

#include <cub/device/device_histogram.cuh>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_reduce.cuh>
#include <cuda/std/functional>
#include <cuda_runtime.h>
#include <thrust/iterator/counting_iterator.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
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

  // These are templates so that only a file that sorts compiles CUB's kernels.
  template <class Sort>
  static std::size_t sort_scratch_bytes(Sort const& work) {
    cub::DoubleBuffer<std::int32_t> values;
    return std::max(count_keys(nullptr, work, {}), sort_pairs(nullptr, work, values, {}));
  }

  template <class Sort>
  static std::int32_t const* sort(cudaStream_t stream, Sort const& work,
                                  std::span<std::byte> scratch) {
    count_keys(stream, work, scratch);
    cub::DoubleBuffer<std::int32_t> values{work.values, work.spare_values};
    sort_pairs(stream, work, values, scratch);
    return values.Current();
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

  template <class Sort>
  static std::size_t count_keys(cudaStream_t stream, Sort const& work,
                                std::span<std::byte> scratch) {
    std::size_t bytes = scratch.size();
    check_cuda(
        cub::DeviceHistogram::HistogramEven(scratch.data(), bytes, work.keys, work.counts,
                                            work.kinds + 1, 0, work.kinds, work.size, stream),
        "cub::DeviceHistogram::HistogramEven");
    return bytes;
  }

  template <class Sort>
  static std::size_t sort_pairs(cudaStream_t stream, Sort const& work,
                                cub::DoubleBuffer<std::int32_t>& values,
                                std::span<std::byte> scratch) {
    std::size_t bytes = scratch.size();
    cub::DoubleBuffer<std::int32_t> keys{work.keys, work.spare_keys};
    auto const bits = static_cast<int>(std::bit_width(static_cast<unsigned>(work.kinds - 1)));
    check_cuda(cub::DeviceRadixSort::SortPairs(scratch.data(), bytes, keys, values, work.size, 0,
                                               bits, stream),
               "cub::DeviceRadixSort::SortPairs");
    return bytes;
  }
};

}  // namespace on_cub

template <>
struct KernelLauncher<Cuda> : CubGrid {};

}  // namespace shardlib::detail
