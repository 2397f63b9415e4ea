#pragma once

#include <shardlib/comm/group.hpp>

#include <algorithm>

namespace shardlib::detail {

SHARDLIB_BODY std::vector<int> members_of_split(HostChannel const& host, int color, int key) {
  std::vector<std::uint64_t> const choices =
      host.all_gather("split", std::uint64_t{static_cast<std::uint32_t>(color)} << 32 |
                                   static_cast<std::uint32_t>(key));
  auto const key_of = [&](int rank) { return static_cast<int>(choices[rank]); };
  std::vector<int> members;
  for (int rank = 0; color >= 0 && rank < host.size(); ++rank) {
    if (static_cast<int>(choices[rank] >> 32) != color) continue;
    members.insert(std::ranges::upper_bound(members, key_of(rank), {}, key_of), rank);
  }
  return members;
}

SHARDLIB_BODY Group<> group_on_host(std::shared_ptr<Transport> transport,
                                    std::shared_ptr<Allocator> const& allocator) {
  return group_over(std::make_shared<GroupResources<Cpu>>(std::nullopt, allocator),
                    std::move(transport));
}

}  // namespace shardlib::detail
