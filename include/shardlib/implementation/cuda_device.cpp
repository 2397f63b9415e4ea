// The placements Cuda and Pinned.

#include <shardlib/device/cuda.ipp>

char const shardlib::detail::cuda_bodies = 0;
