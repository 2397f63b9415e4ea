#pragma once

#include <shardlib/comm/launch.hpp>
#include <shardlib/comm/shm/spawn.hpp>
#include <shardlib/comm/shm/transport.hpp>

namespace shardlib::detail {

SHARDLIB_BODY void launch_on_host(int ranks, LaunchOptions const& options,
                                  Callback<void(Group<>&)> body) {
  if (ranks < 1 || ranks > Board::max_ranks) {
    throw UsageError("cannot launch ", ranks, " ranks. Use 1 to ", Board::max_ranks, '.');
  }
  require_timeout(options.timeout);
  JobSettings const settings{ranks, options.timeout, options.zero_copy, options.chunk_bytes};
  auto const run_rank = [&](std::shared_ptr<Job> const& job) {
    Group<> world = group_on_host(ShmTransport::world(job), options.allocator);
    body(world);
  };
  if (options.ranks_as == RanksAs::threads) return spawn_threads(settings, run_rank);
  spawn_processes(settings, run_rank);
}

}  // namespace shardlib::detail
