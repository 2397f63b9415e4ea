#pragma once

#include <shardlib/comm/nccl/job.hpp>

#include <utility>

namespace shardlib::detail {

SHARDLIB_BODY NcclJob::NcclJob(NcclOptions options, int rank, std::function<void()> watch_peers)
    : options_{std::move(options)},
      resources_{std::make_shared<GroupResources<Cuda>>(options_.stream, options_.allocator)},
      watch_peers_{std::move(watch_peers)} {
  require_timeout(options_.timeout);
  watchdog_.set_rank(rank);
  forget_last_error();
}

SHARDLIB_BODY void NcclJob::require_own_device() const {
  if (int const current = current_device(); current != device_) {
    throw UsageError("the group is on GPU ", device_, ", but this thread's current one is ",
                     current, ". Call Cuda::set_device(", device_, ") on it first.");
  }
}

SHARDLIB_BODY void NcclJob::forget(Communicator& communicator) {
  communicators_.remove_if([&](Communicator const& other) { return &other == &communicator; });
}

SHARDLIB_BODY void NcclJob::track(Call const& call, Cuda::StreamRef stream) {
  std::scoped_lock const lock{attention_};
  Tracked& tracked = recent_[issued_++ % recent_.size()];
  tracked.call = call;
  tracked.issued = Clock::now();
  tracked.done.record(stream);
}

SHARDLIB_BODY void NcclJob::synchronize(Cuda::StreamRef stream) {
  std::scoped_lock const lock{attention_};
  raise_if_failed();
  poll(
      [&] {
        cudaError_t const status = cudaStreamQuery(stream.get());
        if (status != cudaErrorNotReady) check_cuda(status, "cudaStreamQuery");
        return status == cudaSuccess;
      },
      [&] { return oldest_unfinished(); });
}

SHARDLIB_BODY void NcclJob::fail(Failure const& failure) {
  std::scoped_lock const lock{attention_};
  Failure const& first = failure_ ? *failure_ : failure_.emplace(failure);
  watchdog_.print_history_after(first);
  abort_all();
  first.raise();
}

SHARDLIB_BODY void NcclJob::watch_peers() {
  try {
    if (watch_peers_) watch_peers_();
  } catch (Error const&) {
    fail(Failure::current());
  }
}

SHARDLIB_BODY ncclResult_t NcclJob::status_of(ncclComm_t handle, Describe describe) {
  ncclResult_t status = ncclSuccess;
  ncclResult_t const asked = ncclCommGetAsyncError(handle, &status);
  if (asked != ncclSuccess) status = asked;
  if (is_nccl_error(status)) fail_with(status, describe());
  return status;
}

SHARDLIB_BODY void NcclJob::check(ncclResult_t status, char const* function, Call const& call) {
  if (is_nccl_error(status)) fail_with(status, concat(function, " for ", call));
}

SHARDLIB_BODY void NcclJob::fail_with(ncclResult_t status, std::string const& where) {
  watch_peers();  // a peer's own account beats the broken connection that it left
  std::string const last = ncclGetLastError(nullptr);
  // The second wording is that of NCCL 2.30.
  if (status == ncclInvalidUsage && (last.find("Duplicate GPU") != std::string::npos ||
                                     last.find("using the same GPU") != std::string::npos)) {
    fail({ErrorKind::usage, concat("two ranks are on one GPU, which NCCL refuses (", last,
                                   "). Give each rank its own `device`, or set share_device.")});
  }
  std::string const detail = last == stale_error_ ? "" : last;
  bool const is_fenced_in = detail.find("invalid device ordinal") != std::string::npos;
  fail(
      {ErrorKind::transport,
       concat("NCCL failed in ", where, ": ", ncclGetErrorString(status),
              detail.empty() ? "" : " (" + detail + ")",
              is_fenced_in ? ". Let each rank see all of its host's GPUs: under Slurm, use "
                             "--gpus-per-node or --gpu-bind=none."
                           : ". Look for a rank that failed first, or run with NCCL_DEBUG=WARN.")});
}

SHARDLIB_BODY std::string NcclJob::oldest_unfinished() const {
  std::size_t const first = oldest_tracked();
  for (std::size_t number = first; number < issued_; ++number) {
    Tracked const& tracked = recent_[number % recent_.size()];
    if (tracked.done.has_passed()) continue;
    return concat(tracked.call, number == first && first > 0 ? " or a call before it" : "");
  }
  return "work on a stream that has no collective pending";
}

SHARDLIB_BODY std::string NcclJob::find_stall() {
  std::unique_lock const lock{attention_, std::try_to_lock};
  if (!lock || failure_) return {};
  auto const limit =
      options_.timeout + std::min<std::chrono::milliseconds>(options_.timeout, Watchdog::grace);
  for (seen_done_ = std::max(seen_done_, oldest_tracked()); seen_done_ < issued_; ++seen_done_) {
    Tracked const& tracked = recent_[seen_done_ % recent_.size()];
    if (Clock::now() - tracked.issued < limit) break;
    static_cast<void>(cudaSetDevice(device_));
    // Otherwise the query would break a graph that the engine's thread is capturing.
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    static_cast<void>(cudaThreadExchangeStreamCaptureMode(&mode));
    if (cudaEventQuery(tracked.done.get()) == cudaErrorNotReady) return to_string(tracked.call);
  }
  return {};
}

SHARDLIB_BODY void NcclJob::abort_all() noexcept {
  if (communicators_.empty()) return;
  watchdog_.guard("ncclCommAbort", host_call("the end of a failed job"), Watchdog::grace, [&] {
    ncclGroupStart();
    for (Communicator& communicator : communicators_) {
      if (communicator.handle == nullptr) continue;
      ncclCommAbort(std::exchange(communicator.handle, nullptr));
      if (communicator.borrowed_from != nullptr) *communicator.borrowed_from = nullptr;
    }
    return ncclGroupEnd();
  });
}

}  // namespace shardlib::detail
