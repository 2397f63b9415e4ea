#include <algorithm>
#include <utility>

#include "cuda_double/control.hpp"
#include "cuda_double/engine/process.hpp"
#include "cuda_double/nccl/communicator.hpp"

namespace cuda_double {
namespace {

std::shared_ptr<Stream> existing_stream(Process& process, cudaStream_t handle) {
  auto stream = process.find_stream(handle);
  if (!stream) die("a control function was given a stream that does not exist");
  return stream;
}

}  // namespace

void set_schedule(Schedule schedule, std::uint64_t seed) {
  Call const call;
  call->scheduler.set_schedule(schedule, seed);
  call->host_dice.seed(seed);
}

void starve(cudaStream_t stream) {
  Call const call;
  call->scheduler.starve(existing_stream(*call, stream)->index);
}

void starve_by_index(int index) {
  Call const call;
  call->scheduler.starve(index);
}

int streams_created() {
  Call const call;
  return call->scheduler.streams_created();
}

void serve_peers() {
  Call const call;
  call->scheduler.serve_peers();
}

Counters counters() {
  Call const call;
  Counters now = call->counters;
  now.live_bytes = static_cast<std::int64_t>(call->memory.live_bytes());
  for (auto const& [handle, communicator] : nccl().communicators) {
    now.registrations += std::ssize(communicator->registrations);
  }
  return now;
}

Counters cost_of(std::function<void()> const& work) {
  auto const set_lagging = [](bool is_lagging) {
    Call {
    } -> is_lagging = is_lagging;
  };
  Counters const before = counters();
  set_lagging(true);
  try {
    work();
  } catch (...) {
    set_lagging(false);
    throw;
  }
  set_lagging(false);
  Counters cost = counters();
  for (auto const count :
       {&Counters::launches, &Counters::allocations, &Counters::host_waits, &Counters::copies,
        &Counters::device_to_host_copies, &Counters::pinned_bytes, &Counters::pageable_bytes,
        &Counters::collectives, &Counters::nccl_threads, &Counters::stream_waits,
        &Counters::live_bytes, &Counters::registrations}) {
    cost.*count -= before.*count;
  }
  return cost;
}

void after_each_kernel(std::function<void(std::type_info const&)> observer) {
  Call const call;
  call->after_kernel = std::move(observer);
}

std::span<std::byte const> device_addresses() {
  Call const call;
  return call->memory.device_addresses();
}

void set_device_count(int count) {
  Call const call;
  call->device_count = count;
}

void set_memory_capacity(std::size_t bytes) {
  Call const call;
  call->memory.set_capacity(bytes);
}

void set_nccl_version(int version) {
  Call const call;
  nccl().version = version;
}

void fail_nccl_call(int calls_from_now, ncclResult_t error) {
  Call const call;
  nccl().calls_until_failure = std::max(calls_from_now, 1);
  nccl().injected_error = error;
}

void raise_async_error(ncclResult_t error) {
  Call const call;
  nccl().last_error = "injected asynchronous error";
  for (auto const& [handle, communicator] : nccl().communicators) communicator->fail(error);
}

void stall_collectives() {
  Call const call;
  nccl().stalled = true;
}

void occupy(cudaStream_t stream, double seconds) {
  Call const call;
  call->scheduler.enqueue(existing_stream(*call, stream), {.seconds = seconds});
}

void set_durations(Durations const& seconds) {
  Call const call;
  call->durations = seconds;
}

void set_collective_cost(std::function<double(std::size_t)> seconds) {
  Call const call;
  nccl().cost = std::move(seconds);
}

double finish_time(cudaStream_t stream) {
  Call const call;
  return existing_stream(*call, stream)->finish_time;
}

}  // namespace cuda_double
