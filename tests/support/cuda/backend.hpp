#pragma once

#include <shardlib/device/cuda_loops.cuh>
#include <shardlib/device/cuda_stopwatch.hpp>

// The C interface is built for one placement.
#define TEST_C_IMPLEMENTATION <shardlib/interop/c_implementation_cuda.cuh>

namespace test {
using Place = sl::Cuda;
/// Where offloaded state lives.
using Host = sl::Pinned;
inline Place::StreamRef default_stream() { return cudaStreamLegacy; }

}  // namespace test
