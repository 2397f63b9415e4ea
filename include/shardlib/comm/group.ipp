#pragma once

#include <shardlib/comm/group.hpp>

#include <algorithm>

namespace shardlib::detail {

SHARDLIB_BODY std::vector<int> members_of_split(HostChannel const& host, int color, int key) {
  struct Choice {
    int color, key, rank;
  };
  auto choices = host.all_gather("split", Choice{color, key, host.rank()});
  std::ranges::sort(choices, {}, [](Choice const& c) { return std::pair{c.key, c.rank}; });
  std::vector<int> members;
  for (Choice const& choice : choices) {
    if (color >= 0 && choice.color == color) members.push_back(choice.rank);
  }
  return members;
}

SHARDLIB_BODY Group<> group_on_host(std::shared_ptr<Transport> transport,
                                    std::shared_ptr<Allocator> const& allocator) {
  return group_over(std::make_shared<GroupResources<Cpu>>(std::nullopt, allocator),
                    std::move(transport));
}

}  // namespace shardlib::detail
