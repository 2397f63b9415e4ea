#pragma once

#include <shardlib/comm/connect.hpp>
#include <shardlib/comm/nccl.hpp>

#include <cstdlib>
#include <optional>
#include <string>

namespace shardlib {
namespace detail {
inline namespace SHARDLIB_MPI_NAMESPACE {

/// Collective. `host` becomes the CPU group that passed NCCL's id, if there is one.
inline Group<Cuda> connect_gpus(NcclOptions const& options, std::optional<Group<>>& host) {
  Launcher const launcher = find_launcher();
  // NCCL reads these at its first call, which on rank 0 is during the meeting.
  if (options.share_device) pose_as_separate_host(launcher.rank);
  Arrival const arrival = arrive(launcher, {.timeout = options.timeout}, [] {
    ncclUniqueId const id = new_nccl_id();
    return std::string{id.internal, sizeof(id.internal)};
  });
  host = arrival.group;
  Scope const local = on_loopback(arrival.welcome.is_one_host);

  int visible = 0;
  if (cudaGetDeviceCount(&visible) != cudaSuccess) static_cast<void>(cudaGetLastError());
  int const local_rank = launcher.local_rank.value_or(arrival.welcome.local_rank);
  NcclOptions const own = on_own_gpu(options, launcher.rank, local_rank, visible == 1);
  if (!host) {
    ncclUniqueId id{};
    arrival.welcome.secret.copy(id.internal, sizeof(id.internal));
    return nccl_group(id, launcher.rank, launcher.size, own);
  }
  try {
    return nccl_group(*host, own);
  } catch (...) {
    announce_current_failure(*host);
    throw;
  }
}

}  // namespace SHARDLIB_MPI_NAMESPACE
}  // namespace detail

inline namespace SHARDLIB_MPI_NAMESPACE {

/// Collective. `connect` for GPUs, over NCCL on one host or many, with or without MPI. A rank takes
/// the GPU of its local rank, or the only one that it sees.
inline Group<Cuda> connect_cuda(NcclOptions const& options = {}) {
  std::optional<Group<>> host;
  return detail::connect_gpus(options, host);
}

/// The same, around `body(Group<Cuda>&)`. On one host, what it throws is thrown on all ranks.
template <class Body>
void connect_cuda(NcclOptions const& options, Body const& body) {
  std::optional<Group<>> host;
  Group<Cuda> world = detail::connect_gpus(options, host);
  detail::run_on_gpus(world, host, body);
}

}  // namespace SHARDLIB_MPI_NAMESPACE
}  // namespace shardlib
