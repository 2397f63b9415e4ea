#pragma once

#include <shardlib/comm/nccl.hpp>
#include <shardlib/comm/nccl/transport.hpp>

#include <cstdlib>
#include <functional>
#include <memory>
#include <span>
#include <utility>

namespace shardlib {

namespace detail {

/// Checks the loaded library, which is often not the header's, as when PyTorch brings its own.
inline void require_recent_nccl() {
  int version = 0;
  if (ncclGetVersion(&version) == ncclSuccess && version >= NCCL_VERSION(2, 27, 6)) return;
  throw UsageError("the libnccl.so that was loaded has the version code ", version,
                   ". Put NCCL 2.27.6 or later first in LD_LIBRARY_PATH.");
}

inline std::shared_ptr<NcclCommunicator> open_nccl(NcclOptions const& options, int rank,
                                                   std::function<void()> watch_peers) {
  require_recent_nccl();
  Cuda::set_device(options.device ? *options.device : current_device());
  return std::make_shared<NcclCommunicator>(
      std::make_shared<NcclJob>(options, rank, std::move(watch_peers)));
}

inline Group<Cuda> group_of(std::shared_ptr<NcclCommunicator> const& communicator, int rank,
                            int ranks) {
  return group_over(communicator->job()->resources(),
                    std::make_shared<NcclTransport>(communicator, rank, ranks));
}

SHARDLIB_BODY ncclUniqueId new_nccl_id() {
  ncclUniqueId id{};
  if (ncclResult_t const status = ncclGetUniqueId(&id); status != ncclSuccess) {
    throw TransportError("ncclGetUniqueId failed: ", ncclGetErrorString(status),
                         ". Run with NCCL_DEBUG=WARN, and check NCCL_SOCKET_IFNAME.");
  }
  return id;
}

SHARDLIB_BODY Scope on_loopback(bool is_one_host) {
  constexpr char const* name = "NCCL_SOCKET_IFNAME";
  if (!is_one_host || std::getenv(name) != nullptr) return Scope{nullptr};
  ::setenv(name, "lo", 1);
  return Scope{[] { ::unsetenv(name); }};
}

SHARDLIB_BODY void pose_as_separate_host(int rank) {
  ::setenv("NCCL_HOSTID", concat("shardlib-rank-", rank).c_str(), 1);
  ::setenv("NCCL_NET", "Socket", 1);
  ::setenv("NCCL_IB_DISABLE", "1", 1);
  ::setenv("NCCL_MNNVL_ENABLE", "0", 1);
  ::setenv("NCCL_NVLS_ENABLE", "0", 1);
}

}  // namespace detail

SHARDLIB_BODY Group<Cuda> nccl_group(ncclUniqueId const& id, int rank, int ranks,
                                     NcclOptions const& options) {
  detail::require_rank("this rank's number", rank, ranks);
  auto const communicator = detail::open_nccl(options, rank, nullptr);
  communicator->init(id, rank, ranks);
  return detail::group_of(communicator, rank, ranks);
}

SHARDLIB_BODY Group<Cuda> nccl_group(Group<Cpu> const& host, NcclOptions const& options) {
  std::shared_ptr<detail::NcclCommunicator> communicator;
  ncclUniqueId id{};
  host.host().together("the start of NCCL", [&] {
    communicator = detail::open_nccl(options, host.rank(),
                                     [host] { state_of(host).transport->look_for_failures(); });
    if (host.rank() != 0) return;
    communicator->run("ncclGetUniqueId", detail::host_call("the start of NCCL"),
                      [&](ncclComm_t /*none*/) { return ncclGetUniqueId(&id); });
  });
  host.broadcast(std::span{id.internal}, 0);
  communicator->init(id, host.rank(), host.size());
  return detail::group_of(communicator, host.rank(), host.size());
}

SHARDLIB_BODY Group<Cuda> borrow_nccl(ncclComm_t& comm, NcclOptions options) {
  if (comm == nullptr)
    throw UsageError("borrow_nccl got a null communicator. Initialise it first.");
  int device = 0;
  int rank = 0;
  int ranks = 0;
  if (ncclCommCuDevice(comm, &device) != ncclSuccess ||
      ncclCommUserRank(comm, &rank) != ncclSuccess || ncclCommCount(comm, &ranks) != ncclSuccess) {
    throw UsageError(
        "borrow_nccl got a communicator that has failed or is still busy. Wait until "
        "ncclCommGetAsyncError gives ncclSuccess.");
  }
  if (options.device.value_or(device) != device) {
    throw UsageError("the communicator is on GPU ", device, ". Leave the option `device` unset.");
  }
  options.device = device;
  auto const communicator = detail::open_nccl(options, rank, nullptr);
  communicator->borrow(comm);
  return detail::group_of(communicator, rank, ranks);
}

namespace detail {

SHARDLIB_BODY NcclOptions on_own_gpu(NcclOptions options, int rank, int local_rank,
                                     bool is_alone_visible) {
  if (options.share_device) pose_as_separate_host(rank);
  options.device =
      options.device.value_or(options.share_device || is_alone_visible ? 0 : local_rank);
  return options;
}

SHARDLIB_BODY void run_on_gpus(Group<Cuda>& world, std::optional<Group<>> const& host,
                               Callback<void(Group<Cuda>&)> body) {
  try {
    body(world);
  } catch (...) {
    if (host) announce_current_failure(*host);
    throw;
  }
  world.synchronize(world.stream());  // a destructor could not report a failure here
}

SHARDLIB_BODY void launch_on_gpus(int ranks, NcclOptions const& options,
                                  Callback<void(Group<Cuda>&)> body) {
  if (options.stream) throw UsageError("a stream cannot pass to a new process. Leave it unset.");
  launch(ranks, {.ranks_as = RanksAs::processes, .timeout = options.timeout}, [&](Group<>& host) {
    Group<Cuda> world = [&] {
      Scope const local = on_loopback(true);
      return nccl_group(host, on_own_gpu(options, host.rank(), host.rank(), false));
    }();
    run_on_gpus(world, host, body);
  });
}

}  // namespace detail

}  // namespace shardlib
