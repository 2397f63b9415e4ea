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

  static std::size_t sort_scratch_bytes(KeySort const& /*work*/) { return 1; }

  /// Like CUB, it leaves nothing of use in the other arrays.
  static std::int32_t const* sort(cudaStream_t stream, KeySort const& work,
                                  std::span<std::byte> scratch) {
    launch(stream, [=] {
      scratch.front() = {};
      sort_on_host(work);
      for (auto* const used : {work.keys, work.spare_keys, work.values})
        std::fill_n(used, work.size, -1);
    });
    return work.spare_values;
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
