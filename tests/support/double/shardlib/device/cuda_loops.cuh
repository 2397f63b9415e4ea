#pragma once

#include <shardlib/device/cuda.hpp>

#include "cuda_double/launch.hpp"

// Stands in for the library's header of this name, so that a .cu file builds unchanged with the
// host compiler. Threads divide the work just as on a GPU; only the launch differs.

namespace shardlib::detail {
inline namespace on_double {

/// The `Threads` of lane_group.hpp. One caller takes all of a group's lanes through each phase.
struct DoubleLanes {
  static constexpr int held = block_lanes;

  static int size() { return cuda_double::running.lanes; }

  template <class Work>
  static void each_lane(Work const& work) {
    int& lane = cuda_double::running.lane;
    for (lane = size(); lane-- > 0;) work(int{lane});
    lane = cuda_double::Running::all_lanes;
  }

  template <class T>
  static T of_lane(PerLane<T, DoubleLanes> const& values, int lane) {
    return values[lane];
  }

  static void sync() { ++cuda_double::running.syncs; }

  // Atomics do not race, so the trace must not see them.
  [[gnu::no_sanitize_address]] static void atomic_add(std::int64_t& to, std::int64_t value) {
    to += value;
  }
  [[gnu::no_sanitize_address]] static void atomic_max(std::int64_t& to, std::int64_t value) {
    to = value > to ? value : to;
  }

  template <class Function, class... Arguments>
  static void run(Index groups, Function const& function, Arguments... arguments) {
    int const lanes = function.lanes();
    for (Index group = groups; group-- > 0;) {
      cuda_double::running = {group, lanes};
      function.template run<DoubleLanes>(group, arguments...);
    }
  }
};

struct DoubleGrid {
  /// Backwards, so that a kernel which leans on the order of its threads goes wrong.
  template <class Function>
  static void for_each(cudaStream_t stream, Index count, Function const& function) {
    launch(stream, [=] {
      if constexpr (GroupFunction<Function>) {
        DoubleLanes::run(count, function);
      } else {
        for (Index thread = count; thread-- > 0;) {
          cuda_double::running = {thread};
          function(thread);
        }
      }
    });
  }

  template <class Function>
  static void sum(cudaStream_t stream, Index groups, Function const& function, ExactSum* sum) {
    check_cuda(cudaMemsetAsync(sum, 0, sizeof(ExactSum), stream), "cudaMemsetAsync");
    launch(stream, [=] { DoubleLanes::run(groups, function, sum); });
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
