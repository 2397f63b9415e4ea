#pragma once

#include <shardlib/core/awake_clock.hpp>
#include <shardlib/core/descriptor.hpp>

#include <sys/socket.h>

#include <chrono>
#include <string>
#include <vector>

// The few socket calls of the start-up exchange. None blocks past its deadline, a name lookup
// aside.

namespace shardlib::detail {

using Deadline = AwakeClock::time_point;

inline bool is_past(Deadline deadline) { return AwakeClock::now() >= deadline; }

/// Waits for the events, and returns false if the deadline comes first.
bool await(Descriptor const& socket, short events, Deadline deadline);

struct Endpoint {
  sockaddr_storage storage{};
  socklen_t length = sizeof(storage);

  [[nodiscard]] sockaddr const* get() const { return reinterpret_cast<sockaddr const*>(&storage); }
  [[nodiscard]] sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }

  [[nodiscard]] bool is_loopback() const;
};

/// The host's addresses, or none with the reason in `why`. IPv4 comes first, so that all ranks
/// prefer the same address.
std::vector<Endpoint> resolve(std::string const& host, int port, std::string& why);

/// On failure it returns no descriptor, and leaves the code in `error`.
Descriptor listen_on(Endpoint const& endpoint, int& error);

/// Tries once. On failure it returns no descriptor, and leaves the code in `error`.
Descriptor connect_to(Endpoint const& endpoint, Deadline deadline, int& error);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/start_up/tcp.ipp>
#endif
