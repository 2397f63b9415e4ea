#pragma once

#include <cstdint>

namespace shardlib::detail {

/// Equal for processes that can share memory: those under one kernel, in one network namespace,
/// where they reach each other's local sockets. Without /proc, the host's name has to do.
std::uint64_t host_id();

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/device/host_id.ipp>
#endif
