#pragma once

#include <shardlib/comm/transport.hpp>

#include <algorithm>

namespace shardlib::detail {

SHARDLIB_BODY int Transport::rank_among(std::span<int const> members) const {
  return static_cast<int>(std::ranges::find(members, rank_) - members.begin());
}

SHARDLIB_BODY std::vector<int> Transport::renumbered(std::span<int const> members,
                                                     std::span<int const> numbers) {
  std::vector<int> wider;
  for (int const member : members) wider.push_back(numbers[static_cast<std::size_t>(member)]);
  return wider;
}

SHARDLIB_BODY void Transport::note_counts(std::span<Outgoing const> sends,
                                          std::span<Incoming const> receives) {
  for (std::size_t peer = 0; peer < sends.size(); ++peer)
    lineage_.note_bytes(static_cast<int>(peer), sends[peer].bytes, receives[peer].bytes);
}

}  // namespace shardlib::detail
