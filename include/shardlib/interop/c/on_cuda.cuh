#pragma once

#include <shardlib/comm/connect_cuda.hpp>
#include <shardlib/device/cuda_loops.cuh>
#include <shardlib/interop/c/group_options.hpp>

// The counterpart of on_cpu.hpp.

namespace shardlib::detail::c {

using Place = Cuda;

/// Null is the default stream, as it is to CUDA and to every framework that hands its stream over.
inline Cuda::StreamRef stream_of(void* stream) {
  return stream == nullptr ? cudaStreamLegacy : static_cast<cudaStream_t>(stream);
}

inline void launch_ranks(int ranks, shardlib_group_options const* options,
                         Callback<void(Group<Cuda>&)> body) {
  launch_cuda(ranks, group_options<NcclOptions>(options), body);
}

inline Group<Cuda> connect_ranks(shardlib_group_options const* options) {
  return connect_cuda(group_options<NcclOptions>(options));
}

inline Group<Cuda> borrow_ranks(void* communicator, shardlib_group_options const* options) {
  return borrow_nccl(*static_cast<ncclComm_t*>(communicator), group_options<NcclOptions>(options));
}

inline Group<Cuda> ranks_over(shardlib_transport const& /*transport*/,
                              shardlib_group_options const* /*options*/) {
  throw UsageError(
      "a caller's transport moves only host memory. For GPUs, give your ncclComm_t to "
      "shardlib_group_borrow.");
}

}  // namespace shardlib::detail::c
