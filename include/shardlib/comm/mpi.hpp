#pragma once

#include <shardlib/comm/group.hpp>
#include <shardlib/comm/mpi/transport.hpp>

#include <memory>
#include <optional>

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

inline std::shared_ptr<MpiJob> job_on(MPI_Comm comm, MpiOptions const& options) {
  if (!MpiJob::is_running())
    throw UsageError("MPI is not running. Call MPI_Init first, or use mpi_group.");
  int is_between_groups = 0;
  if (comm != MPI_COMM_NULL) MPI_Comm_test_inter(comm, &is_between_groups);
  if (comm == MPI_COMM_NULL || is_between_groups != 0) {
    throw UsageError("a group needs an intracommunicator that this rank is in. Give it one.");
  }
  return std::make_shared<MpiJob>(options);
}

inline std::shared_ptr<MpiTransport> mpi_world(MpiOptions const& options) {
  auto const job = std::make_shared<MpiJob>(options);
  job->start_library();
  return MpiTransport::borrowing(job, MPI_COMM_WORLD);
}

}  // namespace detail

/// Collective. All ranks of the job. If the program has not initialised MPI, this does, and
/// finalises it at exit. See mpi.hpp for threads and timeouts.
inline Group<> mpi_group(MpiOptions const& options = {}) {
  return detail::group_over(detail::mpi_world(options));
}

/// Collective. The ranks of the caller's communicator, which stays the caller's to use and to free:
/// the group works on a duplicate.
inline Group<> borrow_mpi(MPI_Comm comm, MpiOptions const& options = {}) {
  return detail::group_over(detail::MpiTransport::borrowing(detail::job_on(comm, options), comm));
}

/// Collective. The same on the communicator itself, which is freed with the group's last handle.
/// @throws UsageError for MPI_COMM_WORLD and MPI_COMM_SELF.
inline Group<> adopt_mpi(MPI_Comm comm, MpiOptions const& options = {}) {
  auto const job = detail::job_on(comm, options);
  if (comm == MPI_COMM_WORLD || comm == MPI_COMM_SELF) {
    throw UsageError("MPI's own communicators cannot be freed. Use borrow_mpi.");
  }
  return detail::group_over(detail::MpiTransport::owning(job, comm));
}

}  // namespace shardlib
