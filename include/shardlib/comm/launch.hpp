#pragma once

#include <shardlib/comm/group.hpp>

#include <chrono>
#include <memory>

namespace shardlib {

/// What `launch` makes each rank.
enum class RanksAs : std::uint8_t {
  threads,
  /// Children of the caller, which should have no other threads and must not have used CUDA. What
  /// they write to their own memory is lost when they end.
  processes,
};

/// The options of `launch`, which apply to every rank.
struct LaunchOptions {
  RanksAs ranks_as = RanksAs::threads;  ///< Threads share the one `body`, and call it at once.
  /// How long a rank waits for another before the job ends.
  std::chrono::milliseconds timeout = std::chrono::minutes{10};
  /// Whether ranks read each other's memory in place. Off, every byte is copied, as on a network.
  bool zero_copy = true;
  /// A hint: the bytes that a rank stages for one peer at a time. Zero picks what suits caches.
  std::size_t chunk_bytes = 0;
  /// Supplies the memory that only one rank uses, if set. What ranks read of each other's is
  /// always shared memory. Ranks that are threads call it at once.
  std::shared_ptr<Allocator> allocator{};
};

namespace detail {

void launch_on_host(int ranks, LaunchOptions const& options, Callback<void(Group<>&)> body);

}  // namespace detail

/// Runs `body(Group<>&)` on `ranks` new ranks over shared memory, and returns when all have ended.
///
/// If a rank throws or dies, the others throw at their next wait, and this throws the first cause
/// with the rank's number. A shardlib error keeps its type; any other becomes a `RankError`.
template <class Body>
void launch(int ranks, LaunchOptions const& options, Body const& body) {
  detail::launch_on_host(ranks, options, body);
}

/// The same, with ranks as threads and the other default options.
template <class Body>
void launch(int ranks, Body const& body) {
  launch(ranks, {}, body);
}

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/launch.ipp>
#endif
