#pragma once

#include <shardlib/comm/connect.hpp>
#include <shardlib/comm/shm/joined_job.hpp>
#include <shardlib/comm/shm/thread_job.hpp>
#include <shardlib/comm/shm/transport.hpp>
#include <shardlib/comm/start_up/meeting.hpp>

namespace shardlib::detail {

SHARDLIB_BODY Arrival arrive_at_store(Launcher const& launcher, ConnectOptions const& options,
                                      Callback<std::string()> make_secret) {
  JobSettings const settings{launcher.size, options.timeout};
  if (launcher.size == 1) {
    auto const alone =
        std::make_shared<ThreadJob>(std::make_shared<Mapping>(sizeof(Board)), 0, settings, nullptr);
    return {group_on_host(ShmTransport::world(alone), options.allocator), {}};
  }
  if (launcher.address.empty() || launcher.port == 0) {
    throw UsageError(
        "mpirun started this program, but it was built without MPI. Link shardlib::mpi, "
        "or set MASTER_ADDR and MASTER_PORT.");
  }
  auto const secret = [&](bool is_one_host) {
    return is_one_host ? random_job_name() : make_secret();
  };
  Welcome const welcome = Meeting{launcher, options.timeout}.attend(secret);
  if (!welcome.is_one_host) return {std::nullopt, welcome};
  return {group_on_host(join_on_host(welcome.secret, launcher.rank, settings), options.allocator),
          welcome};
}

}  // namespace shardlib::detail
