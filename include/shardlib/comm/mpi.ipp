#pragma once

#include <shardlib/comm/mpi.hpp>

namespace shardlib {

namespace detail {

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

SHARDLIB_BODY std::shared_ptr<MpiTransport> mpi_world(MpiOptions const& options) {
  auto const job = std::make_shared<MpiJob>(options);
  job->start_library();
  return MpiTransport::borrowing(job, MPI_COMM_WORLD);
}

}  // namespace detail

SHARDLIB_BODY Group<> borrow_mpi(MPI_Comm comm, MpiOptions const& options) {
  return detail::group_over(detail::MpiTransport::borrowing(detail::job_on(comm, options), comm));
}

SHARDLIB_BODY Group<> adopt_mpi(MPI_Comm comm, MpiOptions const& options) {
  auto const job = detail::job_on(comm, options);
  if (comm == MPI_COMM_WORLD || comm == MPI_COMM_SELF) {
    throw UsageError("MPI's own communicators cannot be freed. Use borrow_mpi.");
  }
  return detail::group_over(detail::MpiTransport::owning(job, comm));
}

}  // namespace shardlib
