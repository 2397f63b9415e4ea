// The manual's names that need CUDA, NCCL or MPI. The host compiler reads this, and nothing runs.

#define SHARDLIB_NO_SHORT_NAME
#include <shardlib/comm/group.hpp>

#if WITH_CUDA
#include <shardlib/device/cuda.hpp>
#include <shardlib/device/cuda_stopwatch.hpp>
#endif
#if WITH_NCCL
#include <shardlib/comm/connect_cuda.hpp>
#include <shardlib/comm/nccl.hpp>
#endif
#if WITH_MPI
#include <shardlib/comm/mpi.hpp>
#ifndef SHARDLIB_WITH_MPI
#error "shardlib::mpi must define SHARDLIB_WITH_MPI"
#endif
#endif

#include <chrono>
#include <vector>

// These need nvcc, and declare no public name of their own. The GPU suites build them.
#if !__has_include(<shardlib/device/cuda_loops.cuh>) || \
    !__has_include(<shardlib/interop/c_implementation_cuda.cuh>)
#error "a header that the manual names has moved"
#endif

/// Another library's, which would clash with the short name.
namespace sl {}

namespace pin {

using namespace shardlib;
using namespace std::chrono_literals;

#if WITH_CUDA
static_assert(Placement<Cuda> && Placement<Pinned>);
static_assert(dtype_of<__nv_bfloat16> == DType::bfloat16 && dtype_of<__half> == DType::float16);
#endif

#if WITH_NCCL
inline std::vector<Group<Cuda>> use_nccl(Group<> const& host, ncclUniqueId const& id,
                                         ncclComm_t& comm, cudaStream_t stream) {
  NcclOptions const options{.device = 0,
                            .stream = stream,
                            .timeout = 1min,
                            .check_calls = true,
                            .allocator = Cuda::default_allocator(),
                            .register_buffers = false,
                            .chunk_bytes = 0,
                            .share_device = false};
  auto const body = [](Group<Cuda>& world) { world.barrier(world.stream()); };
  launch_cuda(2, body);
  launch_cuda(2, options, body);
  connect_cuda(options, body);
  return {connect_cuda(),       connect_cuda(options),
          nccl_group(host),     nccl_group(host, options),
          nccl_group(id, 0, 2), nccl_group(id, 0, 2, options),
          borrow_nccl(comm),    borrow_nccl(comm, options)};
}
#endif

#if WITH_MPI
inline std::vector<Group<>> use_mpi(MPI_Comm comm) {
  MpiOptions const options{.timeout = 1min,
                           .check_calls = true,
                           .shared_memory_subgroups = false,
                           .chunk_bytes = 0,
                           .max_message_bytes = 1 << 20};
  return {mpi_group(),     mpi_group(options),      borrow_mpi(comm), borrow_mpi(comm, options),
          adopt_mpi(comm), adopt_mpi(comm, options)};
}
#endif

}  // namespace pin
