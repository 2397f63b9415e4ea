#pragma once

#include <shardlib/comm/group.hpp>

#include <chrono>
#include <functional>
#include <memory>
#include <span>

namespace shardlib {

/// Host memory that travels to or from another rank. It is never empty.
struct Message {
  int peer;           ///< A rank of the group that `custom_group` made, and never this one.
  void* data;         ///< Only read, if it is sent.
  std::size_t bytes;  ///< The peer's matching message has as many.
};

/// The one operation of a caller's transport: start all sends and receives, and return when all
/// have ended. Messages between two ranks match in the order in which they were given. If that
/// fails or passes the timeout, it lets go of the memory and throws, if it can a `TimeoutError`.
using Exchange =
    std::function<void(std::span<Message const> sends, std::span<Message const> receives,
                       std::chrono::milliseconds timeout)>;

/// The options of `custom_group`. Every rank gives the same.
struct CustomOptions {
  /// Passed to each exchange, which enforces it.
  std::chrono::milliseconds timeout = std::chrono::minutes{10};
  /// Compare every call across ranks, as set-up always does. Each then costs one more exchange.
  bool check_calls = false;
  /// Supplies all of the group's memory, if set.
  std::shared_ptr<Allocator> allocator{};
};

/// Collective. A group of CPU ranks over the caller's own transport, such as a framework's process
/// group. `exchange` is kept until the group and its subgroups have gone.
Group<> custom_group(int rank, int ranks, Exchange exchange, CustomOptions options = {});

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/custom.ipp>
#endif
