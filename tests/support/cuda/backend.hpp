#pragma once

#include <shardlib/device/cuda_loops.cuh>

namespace test {
using Place = sl::Cuda;
/// Where offloaded state lives.
using Host = sl::Pinned;
}  // namespace test
