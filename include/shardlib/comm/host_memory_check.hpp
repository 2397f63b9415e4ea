#pragma once

#include <shardlib/comm/host_channel.hpp>

namespace shardlib::detail {

/// Collective. Throws on every rank unless each host has room for the `bytes` of all its ranks.
void require_memory_of_hosts(HostChannel const& host, std::string_view what, std::uint64_t bytes);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/host_memory_check.ipp>
#endif
