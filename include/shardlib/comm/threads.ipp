#pragma once

#include <shardlib/comm/threads.hpp>
#include <shardlib/device/thread_team.hpp>

#include <memory>

namespace shardlib {

SHARDLIB_BODY Group<> with_threads(Group<> const& group, int threads) {
  if (threads < 1 || threads > 1024)
    throw UsageError("a rank cannot use ", threads, " threads. Use 1 to 1024.");
  if (threads == 1) return group;
  struct Resources {
    Resources(int count, std::shared_ptr<Allocator> const& allocator)
        : team{count}, shared{team.stream(), allocator} {}
    detail::ThreadTeam team;
    detail::GroupResources<Cpu> shared;
  };
  auto const resources = std::make_shared<Resources>(threads, group.allocator());
  Group<> threaded =
      detail::group_over<Cpu>({resources, &resources->shared}, state_of(group).transport);
  state_of(threaded).scratch = state_of(group).scratch;
  return threaded;
}

}  // namespace shardlib
