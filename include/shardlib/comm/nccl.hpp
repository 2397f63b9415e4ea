#pragma once

#include <shardlib/comm/launch.hpp>
#include <shardlib/comm/nccl/options.hpp>
#include <shardlib/core/scope.hpp>

#include <nccl.h>

#include <optional>

/// @file
/// The ways to get a group of GPUs. Each is collective, and makes this rank's GPU the current one.
/// Destroy groups on every rank, in one order: each waits, within the deadline, for its queued
/// work.

namespace shardlib {
namespace detail {

static_assert(NCCL_VERSION_CODE >= NCCL_VERSION(2, 27, 6),
              "shardlib: this nccl.h is too old. Use NCCL 2.27.6 or later");

ncclUniqueId new_nccl_id();

/// Keeps NCCL's sockets on loopback if it starts within the scope, unless the user has chosen an
/// interface. The variable then goes again, so that the process's children do not inherit it.
Scope on_loopback(bool is_one_host);

/// Sets the variables that let ranks share a GPU, which NCCL refuses to ranks with one host id. It
/// reads them once, at its first call.
void pose_as_separate_host(int rank);

}  // namespace detail

/// Collective. From an id that one rank got from `ncclGetUniqueId` and that you have passed to the
/// others. See nccl.hpp for what all groups of GPUs have in common.
Group<Cuda> nccl_group(ncclUniqueId const& id, int rank, int ranks,
                       NcclOptions const& options = {});

/// Collective. With the ranks of a host group, which passes the id. When that group sees a rank
/// fail, waits on this one end at once with the same error.
Group<Cuda> nccl_group(Group<Cpu> const& host, NcclOptions const& options = {});

/// Collective. On the caller's communicator, which shardlib never destroys. The variable must
/// outlive the group: after a timeout or an NCCL error, shardlib aborts the communicator and sets
/// the variable to null.
Group<Cuda> borrow_nccl(ncclComm_t& comm, NcclOptions options = {});

namespace detail {

/// Fills in the rank's GPU. A launcher that shows each rank only its own has numbered that one 0.
NcclOptions on_own_gpu(NcclOptions options, int rank, int local_rank, bool is_alone_visible);

/// Runs `body`, and tells a host group of its failure before NCCL is aborted, so that the other
/// ranks learn the cause and not its effect.
void run_on_gpus(Group<Cuda>& world, std::optional<Group<>> const& host,
                 Callback<void(Group<Cuda>&)> body);
void launch_on_gpus(int ranks, NcclOptions const& options, Callback<void(Group<Cuda>&)> body);

}  // namespace detail

/// Runs `body(Group<Cuda>&)` in a new process for each of this host's first `ranks` GPUs. Failures
/// are as for `launch`. The caller must not have used CUDA, which does not survive a fork.
template <class Body>
void launch_cuda(int ranks, NcclOptions const& options, Body const& body) {
  detail::launch_on_gpus(ranks, options, body);
}

/// The same, with the default options.
template <class Body>
void launch_cuda(int ranks, Body const& body) {
  launch_cuda(ranks, {}, body);
}

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/nccl.ipp>
#endif
