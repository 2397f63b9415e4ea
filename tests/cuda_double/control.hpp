// What a test can ask of the double, beyond the CUDA, NCCL and cuBLAS calls. See README.md.
// Every function acts on the calling process, which is one rank.
#pragma once

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <typeinfo>

#include "cuda_double/launch.hpp"

namespace cuda_double {

// Schedules

enum class Schedule {
  lazy,    ///< Runs only what a host wait or query depends on, as late as possible.
  eager,   ///< Runs everything that can run, at once.
  random,  ///< Picks among runnable streams, and holds one back for long stretches.
};

/// Also ends any starvation. The seed decides which NCCL calls return `ncclInProgress`, too.
void set_schedule(Schedule schedule, std::uint64_t seed = 0);

/// Runs `stream` only when the host or a peer cannot go on without it, and all others eagerly.
void starve(cudaStream_t stream);

/// Starves the stream that this process creates `index`-th, from 0. It need not exist yet.
void starve_by_index(int index);
[[nodiscard]] int streams_created();

/// Runs the NCCL work that peers are waiting for. There is no background thread, so a rank that
/// blocks outside the double with collectives pending must call this while it waits.
void serve_peers();

// Observation

struct Counters {
  std::int64_t launches = 0;               ///< Kernels and matrix products.
  std::int64_t allocations = 0;            ///< Device and pinned memory, streams and events.
  std::int64_t host_waits = 0;             ///< Times the host blocked: see README.md.
  std::int64_t copies = 0;                 ///< Copies and fills of every kind.
  std::int64_t device_to_host_copies = 0;  ///< Into pinned or pageable memory.
  std::int64_t pinned_bytes = 0;           ///< Copied between the device and pinned memory.
  std::int64_t pageable_bytes = 0;         ///< Copied to or from pageable memory.
  std::int64_t collectives = 0;            ///< NCCL launches: a lone call, or a whole group.
  std::int64_t nccl_threads = 0;           ///< Those of them on non-blocking communicators.
  std::int64_t stream_waits = 0;           ///< Calls of `cudaStreamWaitEvent`.
  std::int64_t live_bytes = 0;             ///< Device memory whose free has not been called.
  std::int64_t registrations = 0;          ///< Buffers registered with NCCL at present.
};

[[nodiscard]] Counters counters();

/// What `work` adds to the counters. Meanwhile the device lags: the first query of work that the
/// host has not waited for finds it unfinished, so a glance is told from a wait under any schedule.
[[nodiscard]] Counters cost_of(std::function<void()> const& work);

/// Calls `observer` after each kernel has run, with the type of its closure. Null ends that.
void after_each_kernel(std::function<void(std::type_info const&)> observer);

/// All the addresses that device memory may have.
[[nodiscard]] std::span<std::byte const> device_addresses();

// The machine

void set_device_count(int count);
void set_memory_capacity(std::size_t bytes);
/// As a code such as 22809. By default it is the header's.
void set_nccl_version(int version);

// Faults

/// Makes an NCCL call return `error`; 1 means the next. `ncclCommGetAsyncError` and `ncclCommAbort`
/// neither count nor fail.
void fail_nccl_call(int calls_from_now, ncclResult_t error);

/// Fails every communicator of this rank. Their operations hang until `ncclCommAbort`.
void raise_async_error(ncclResult_t error);

/// NCCL operations issued from now on hang until `ncclCommAbort`, with no error. The rank recovers
/// once it has aborted its last communicator.
void stall_collectives();

// Virtual time, which does not depend on the schedule. An operation starts when its stream
// predecessor, its awaited events and its communicator predecessor have ended.

void occupy(cudaStream_t stream, double seconds);

/// By default kernels and copies take no time.
struct Durations {
  double kernel = 0;
  double copied_byte = 0;
};
void set_durations(Durations const& seconds);

/// `bytes` is the larger of all that this rank's call or group sends and all that it receives.
void set_collective_cost(std::function<double(std::size_t bytes)> seconds);

/// When all the work queued so far on `stream` ends.
[[nodiscard]] double finish_time(cudaStream_t stream);

}  // namespace cuda_double
