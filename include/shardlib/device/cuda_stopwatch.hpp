#pragma once

#include <shardlib/device/cuda.hpp>
#include <shardlib/device/stopwatch.hpp>

#include <nvtx3/nvToolsExt.h>

#include <cmath>
#include <memory>
#include <vector>

// Lets a `Trace` time a GPU's streams, by events, and show its spans to Nsight as NVTX ranges.

namespace shardlib::detail {

template <>
struct StopwatchOf<Cuda> final : Stopwatch {
  std::size_t mark(NativeStream stream) override {
    cudaEvent_t event = nullptr;
    check_cuda(cudaEventCreate(&event), "cudaEventCreate");
    marks.emplace_back(event);
    check_cuda(cudaEventRecord(event, static_cast<cudaStream_t>(stream)), "cudaEventRecord");
    return marks.size() - 1;
  }

  [[nodiscard]] double microseconds_at(std::size_t mark) const override {
    float milliseconds = 0;
    check_cuda(cudaEventElapsedTime(&milliseconds, marks[origin].get(), marks[mark].get()),
               "cudaEventElapsedTime");
    double const microseconds = origin_microseconds + 1e3 * milliseconds;
    if (std::abs(milliseconds) > 1e3F) {
      origin = mark;
      origin_microseconds = microseconds;
    }
    return microseconds;
  }

  void open_range(std::string const& name) override { nvtxRangePushA(name.c_str()); }
  void close_range() override { nvtxRangePop(); }

  std::vector<std::unique_ptr<CUevent_st, DestroyWith<cudaEventDestroy>>> marks;
  /// CUDA answers with a float, which after an hour has steps of 250 microseconds. So times are
  /// taken from a mark nearby.
  mutable std::size_t origin = 0;
  mutable double origin_microseconds = 0;
};

}  // namespace shardlib::detail
