#pragma once

#include <shardlib/device/cuda.hpp>

#include "cuda_double/launch.hpp"

// Stands in for the library's header of this name, so that a .cu file builds unchanged with the
// host compiler. Threads divide the work just as on a GPU; only the launch differs.

namespace shardlib::detail {
inline namespace on_double {

struct DoubleGrid {
  /// Backwards, so that a kernel which leans on the order of its threads goes wrong.
  template <class Function>
  static void for_each(cudaStream_t stream, Index threads, Function const& function) {
    launch(stream, [=] {
      for (Index thread = threads; thread-- > 0;) function(thread);
    });
  }

  template <class Function>
  static std::size_t sum_scratch_bytes(Index /*threads*/, Function const& /*function*/) {
    return sizeof(ExactSum);
  }

  template <class Function>
  static void sum(cudaStream_t stream, Index threads, Function const& function, ExactSum* sum,
                  std::span<std::byte> scratch) {
    launch(stream, [=, partial = reinterpret_cast<ExactSum*>(scratch.data())] {
      *partial = ExactSum{};
      for (Index thread = threads; thread-- > 0;) *partial = *partial + function(thread);
      *sum = *partial;
    });
  }

  template <class Work>
  static std::size_t scratch_bytes(Work const& /*work*/) {
    return 1;
  }

  /// Like CUB, it leaves nothing of use in the other arrays.
  static std::int32_t const* run(cudaStream_t stream, KeySort const& work,
                                 std::span<std::byte> scratch) {
    launch(stream, [=] {
      scratch.front() = {};
      sort_on_host(work);
      for (auto* const used : {work.keys, work.spare_keys, work.values})
        std::fill_n(used, work.size, -1);
    });
    return work.spare_values;
  }

  /// Which array has the result follows the number of passes, as in CUB.
  static Position const* run(cudaStream_t stream, PairSort const& work,
                             std::span<std::byte> scratch) {
    Position* const result = ceil_div(work.bits, 8) % 2 == 0 ? work.values : work.spare_values;
    launch(stream, [=] {
      scratch.front() = {};
      std::vector<std::array<std::uint64_t, 3>> pairs;
      for (std::uint64_t i = 0; i < static_cast<std::uint64_t>(work.size); ++i)
        pairs.push_back({work.keys[i] << (64 - work.bits), i, work.values[i]});
      std::sort(pairs.begin(), pairs.end());
      for (auto* const used : {work.keys, work.spare_keys}) std::fill_n(used, work.size, -1);
      for (auto* const used : {work.values, work.spare_values}) std::fill_n(used, work.size, -1);
      for (std::size_t i = 0; i < pairs.size(); ++i) result[i] = static_cast<Position>(pairs[i][2]);
    });
    return result;
  }

  static void run(cudaStream_t stream, PrefixSum const& work, std::span<std::byte> scratch) {
    launch(stream, [=] {
      scratch.front() = {};
      std::inclusive_scan(work.values, work.values + work.size, work.values);
    });
  }

 private:
  template <class Kernel>
  static void launch(cudaStream_t stream, Kernel const& kernel) {
    cuda_double::launch(stream, kernel);
    check_cuda(cudaGetLastError(), "a launch");
  }
};

}  // namespace on_double

template <>
struct KernelLauncher<Cuda> : DoubleGrid {};

}  // namespace shardlib::detail
