// The library's kernels, built by the host compiler for the double.

#include <shardlib/implementation/kernels.cu>
