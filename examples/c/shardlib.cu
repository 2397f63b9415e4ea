// The same as shardlib.cpp, for GPUs.
#include <shardlib/interop/c_implementation_cuda.cuh>
