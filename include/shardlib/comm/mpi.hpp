#pragma once

#include <shardlib/comm/group.hpp>
#include <shardlib/comm/mpi/transport.hpp>

#include <memory>

/// @file
/// The ways to get a group of CPU ranks over MPI. Each is collective. Ranks that share a process
/// must not call MPI at once, unless the program has asked for MPI_THREAD_MULTIPLE.
///
/// After a timeout, MPI may still use the caller's own buffers of that call. Exit with an error,
/// without MPI_Finalize; the launcher then ends the other ranks. A watchdog does so after 30
/// seconds.

namespace shardlib {
namespace detail {

inline Group<> group_over(std::shared_ptr<MpiTransport> const& transport) {
  return group_on_host(transport, transport->allocator());
}

std::shared_ptr<MpiTransport> mpi_world(MpiOptions const& options);

}  // namespace detail

/// Collective. All ranks of the job. If the program has not initialised MPI, this does, and
/// finalises it at exit. See mpi.hpp for threads and timeouts.
inline Group<> mpi_group(MpiOptions const& options = {}) {
  return detail::group_over(detail::mpi_world(options));
}

/// Collective. The ranks of the caller's communicator, which stays the caller's to use and to free:
/// the group works on a duplicate.
Group<> borrow_mpi(MPI_Comm comm, MpiOptions const& options = {});

/// Collective. The same on the communicator itself, which is freed with the group's last handle.
/// @throws UsageError for MPI_COMM_WORLD and MPI_COMM_SELF.
Group<> adopt_mpi(MPI_Comm comm, MpiOptions const& options = {});

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/mpi.ipp>
#endif
