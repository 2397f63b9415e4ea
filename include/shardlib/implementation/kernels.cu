// The kernels that cuda.cpp launches.

#include <shardlib/device/cuda_loops.cuh>
#include <shardlib/implementation/kernels.hpp>

SHARDLIB_KERNELS()
