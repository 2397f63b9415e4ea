#pragma once

#include <shardlib/comm/host_memory_check.hpp>
#include <shardlib/device/host_id.hpp>
#include <shardlib/device/host_memory.hpp>

#include <algorithm>

namespace shardlib::detail {

SHARDLIB_BODY void require_memory_of_hosts(HostChannel const& host, std::string_view what,
                                           std::uint64_t bytes) {
  struct Need {
    std::uint64_t host, bytes;
  };
  Need const own{host_id(), bytes};
  std::uint64_t total = 0;
  for (Need const& need : host.all_gather(what, own)) {
    if (need.host == own.host) total += std::min(need.bytes, unlimited - total);
  }
  host.together(what, [&] { require_host_memory(concat(what, " on this host's ranks"), total); });
}

}  // namespace shardlib::detail
