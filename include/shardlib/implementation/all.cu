// What GPUs need as one file, for builds that find the library with pkg-config.

#include <shardlib/implementation_cuda.cuh>
