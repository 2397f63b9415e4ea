#pragma once

#include <shardlib/device/cuda.hpp>

#include <cub/device/device_histogram.cuh>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_reduce.cuh>
#include <cub/device/device_scan.cuh>
#include <cuda/std/functional>
#include <cuda_runtime.h>
#include <thrust/iterator/counting_iterator.h>

#include <algorithm>
#include <array>
#include <bit>
#include <concepts>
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

  template <class Work>
  static std::size_t scratch_bytes(Work const& work) {
    std::size_t bytes = 0;
    call_cub(nullptr, work, nullptr, bytes);
    return bytes;
  }

  template <class Work>
  static typename Work::Result run(cudaStream_t stream, Work const& work,
                                   std::span<std::byte> scratch) {
    std::size_t bytes = scratch.size();
    return call_cub(stream, work, scratch.data(), bytes);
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

  // These are templates so that only a file that uses one compiles CUB's kernels for it.
  template <std::same_as<KeySort> Work>
  static std::int32_t const* call_cub(cudaStream_t stream, Work const& work, void* scratch,
                                      std::size_t& bytes) {
    std::size_t histogram_bytes = bytes;
    check_cuda(
        cub::DeviceHistogram::HistogramEven(scratch, histogram_bytes, work.keys, work.counts,
                                            work.kinds + 1, 0, work.kinds, work.size, stream),
        "cub::DeviceHistogram::HistogramEven");
    auto const bits = static_cast<int>(std::bit_width(static_cast<unsigned>(work.kinds - 1)));
    auto const* const sorted = sort_pairs(stream, work, work.size, bits, scratch, bytes);
    bytes = std::max(bytes, histogram_bytes);
    return sorted;
  }

  template <std::same_as<PairSort> Work>
  static Position const* call_cub(cudaStream_t stream, Work const& work, void* scratch,
                                  std::size_t& bytes) {
    return sort_pairs(stream, work, static_cast<Position>(work.size), work.bits, scratch, bytes);
  }

  template <std::same_as<PrefixSum> Work>
  static void call_cub(cudaStream_t stream, Work const& work, void* scratch, std::size_t& bytes) {
    check_cuda(
        cub::DeviceScan::InclusiveSum(scratch, bytes, work.values, work.values, work.size, stream),
        "cub::DeviceScan::InclusiveSum");
  }

  template <class Work, class Count>
  static typename Work::Result sort_pairs(cudaStream_t stream, Work const& work, Count size,
                                          int bits, void* scratch, std::size_t& bytes) {
    cub::DoubleBuffer keys{work.keys, work.spare_keys};
    cub::DoubleBuffer values{work.values, work.spare_values};
    check_cuda(cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, values, size, 0, bits, stream),
               "cub::DeviceRadixSort::SortPairs");
    return values.Current();
  }
};

}  // namespace on_cub

template <>
struct KernelLauncher<Cuda> : CubGrid {};

}  // namespace shardlib::detail
