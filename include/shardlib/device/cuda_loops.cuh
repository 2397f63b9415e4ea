#pragma once

#include <shardlib/device/cuda.hpp>

#include <cub/device/device_histogram.cuh>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>
#include <cuda_runtime.h>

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

/// Room for four blocks on a multiprocessor leaves a thread 64 registers. Given that many, ptxas
/// uses them, so the light kernels over elements go without a bound and keep more warps.
template <class Function>
inline constexpr int least_resident_blocks = 4;
template <class Formula>
inline constexpr int least_resident_blocks<PackThread<Formula>> = 0;
template <class Formula>
inline constexpr int least_resident_blocks<TaskThread<Formula>> = 0;

/// The `Threads` of lane_group.hpp: a row of the thread block, which is a part of one warp.
struct WarpLanes {
  static constexpr int held = 1;

  __device__ static int size() { return static_cast<int>(blockDim.x); }
  __device__ static Index group() { return Index{blockIdx.x} * blockDim.y + threadIdx.y; }

  template <class Work>
  __device__ __forceinline__ static void each_lane(Work const& work) {
    work(static_cast<int>(threadIdx.x));
  }

  template <class T>
  __device__ __forceinline__ static T of_lane(PerLane<T, WarpLanes> const& values, int lane) {
    struct Words {
      std::uint32_t at[sizeof(T) / sizeof(std::uint32_t)];
    };
    auto words = bit_cast<Words>(values);
    for (std::uint32_t& word : words.at) word = __shfl_sync(members(), word, lane, size());
    return bit_cast<T>(words);
  }

  __device__ static void sync() { __syncwarp(members()); }

  __device__ static void atomic_add(std::int64_t& to, std::int64_t value) {
    atomicAdd(reinterpret_cast<unsigned long long*>(&to), static_cast<unsigned long long>(value));
  }
  __device__ static void atomic_max(std::int64_t& to, std::int64_t value) {
    atomicMax(reinterpret_cast<long long*>(&to), static_cast<long long>(value));
  }

 private:
  __device__ static unsigned members() {
    return ((1U << blockDim.x) - 1) << (threadIdx.y * blockDim.x % 32);
  }
};

// cub::DeviceFor would inline four copies of the function, which doubles the time to compile it.
template <class Function>
__global__ void __launch_bounds__(threads_per_block) each_thread(Index threads, Function function) {
  Index const thread = Index{blockIdx.x} * threads_per_block + threadIdx.y;  // groups of one
  if (thread < threads) function(thread);
}

template <class Function>
__global__ void __launch_bounds__(threads_per_block, least_resident_blocks<Function>)
    each_group(Index groups, Function function) {
  if (WarpLanes::group() < groups) function.template run<WarpLanes>(WarpLanes::group());
}

/// The groups of a thread block meet in shared memory, so that few atomics reach `sum`.
template <class Function>
__global__ void __launch_bounds__(threads_per_block, least_resident_blocks<Function>)
    sum_groups(Index groups, Function function, ExactSum* sum) {
  __shared__ ExactSum shared;
  [[maybe_unused]] unsigned const lanes = blockDim.x;
  __builtin_assume(lanes == block_lanes);
  if (threadIdx.x == 0 && threadIdx.y == 0) shared = {};
  __syncthreads();
  if (WarpLanes::group() < groups) function.template run<WarpLanes>(WarpLanes::group(), &shared);
  __syncthreads();
  if (threadIdx.y > 0) return;
  if (unsigned const bin = threadIdx.x; bin < ExactSum::bin_count && shared.bins[bin] != 0)
    WarpLanes::atomic_add(sum->bins[bin], shared.bins[bin]);
  if (threadIdx.x == 0) WarpLanes::atomic_max(sum->largest, shared.largest);
}

struct CubGrid {
  template <class Function>
  static void for_each(cudaStream_t stream, Index count, Function const& function) {
    if constexpr (GroupFunction<Function>) {
      launch(stream, each_group<Function>, function.lanes(), count, function);
    } else {
      launch(stream, each_thread<Function>, 1, count, function);
    }
  }

  template <class Function>
  static void sum(cudaStream_t stream, Index groups, Function const& function, ExactSum* sum) {
    check_cuda(cudaMemsetAsync(sum, 0, sizeof(ExactSum), stream), "cudaMemsetAsync");
    launch(stream, sum_groups<Function>, block_lanes, groups, function, sum);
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
  /// Runs `kernel(groups, arguments...)`, with a row of the thread block for each group.
  template <class... Arguments>
  static void launch(cudaStream_t stream, void (*kernel)(Index, Arguments...), int lanes,
                     Index groups, Arguments... arguments) {
    if (groups <= 0) return;
    dim3 const block(lanes, threads_per_block / lanes);
    // The cap is past the largest grid, so that the runtime refuses it and nothing wraps around.
    auto const blocks =
        static_cast<unsigned>(std::min(ceil_div<Index>(groups, block.y), Index{1} << 31));
    std::array<void*, 1 + sizeof...(Arguments)> addresses{&groups,
                                                          static_cast<void*>(&arguments)...};
    check_cuda(cudaLaunchKernel(kernel, blocks, block, addresses.data(), 0, stream),
               "cudaLaunchKernel");
  }

  // Without scratch, CUB only says how much it needs, which is never zero.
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
