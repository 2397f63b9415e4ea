#pragma once

#include <shardlib/device/cuda.hpp>

#include <chrono>
#include <memory>
#include <optional>

namespace shardlib {

/// For a group of GPUs and its subgroups. The device, stream and allocator are each rank's own;
/// give every rank the same for the rest.
struct NcclOptions {
  /// This rank's GPU. By default the current one, or under `launch_cuda` the rank's number.
  /// Under `connect_cuda` it is the local rank's, or the only one that the rank sees.
  std::optional<int> device{};
  /// The caller's stream, to be the group's `stream()`. It must outlive the group and its memory.
  std::optional<Cuda::StreamRef> stream{};
  /// How long a wait may take before the communicators are aborted.
  std::chrono::milliseconds timeout = std::chrono::minutes{10};
  /// Compare every call across ranks, as set-up always does. The host then waits in each call.
  bool check_calls = false;
  /// Supplies all device memory, if set.
  std::shared_ptr<Allocator> allocator{};
  /// Take shardlib's own large buffers from `ncclMemAlloc` and register them, unless there is an
  /// `allocator`.
  bool register_buffers = true;
  /// A hint: the bytes that `Ordered` stages for one peer at a time. Zero is 64 MiB over all peers.
  std::size_t chunk_bytes = 0;
  /// For tests under `launch_cuda` or `connect_cuda`: put all ranks on one GPU. They pose as
  /// separate hosts and talk through loopback sockets, so timings mean nothing.
  bool share_device = false;
  /// Make blocking communicators, whose calls NCCL launches without starting a thread. A rank that
  /// is stuck in such a call cannot throw, so the watchdog ends its process.
  bool blocking = false;
};

}  // namespace shardlib
