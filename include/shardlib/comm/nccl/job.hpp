#pragma once

#include <shardlib/comm/group_state.hpp>
#include <shardlib/comm/nccl/options.hpp>
#include <shardlib/comm/watchdog.hpp>

#include <nccl.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

namespace shardlib::detail {

/// Any call on a non-blocking communicator may answer `ncclInProgress`.
inline bool is_nccl_error(ncclResult_t status) {
  return status != ncclSuccess && status != ncclInProgress;
}

/// One rank's communicators, and the only thing that waits for them.
///
/// NCCL has no deadlines, so each wait polls. The first failure aborts every communicator, since a
/// kernel that is stuck in one would hold up the others, and every later call throws it again.
class NcclJob {
 public:
  struct Communicator {
    ncclComm_t handle = nullptr;
    /// The caller's variable, if the communicator is borrowed.
    ncclComm_t* borrowed_from = nullptr;
  };

  /// `watch_peers` throws once it learns, by some other route, that a rank has failed.
  NcclJob(NcclOptions options, int rank, std::function<void()> watch_peers);
  NcclJob(NcclJob const&) = delete;
  NcclJob& operator=(NcclJob const&) = delete;

  /// Aborts what is still open. An exception left that, so its peers cannot be counted on.
  ~NcclJob() { abort_all(); }

  [[nodiscard]] NcclOptions const& options() const { return options_; }
  [[nodiscard]] std::shared_ptr<GroupResources<Cuda>> const& resources() const {
    return resources_;
  }
  [[nodiscard]] bool has_failed() const { return failure_.has_value(); }

  [[nodiscard]] int device() const { return device_; }

  /// NCCL never clears its last message, so a later error must not quote the present one.
  void forget_last_error() { stale_error_ = ncclGetLastError(nullptr); }

  /// Locks the job. NCCL serves one thread at a time, but any thread may let go of a buffer.
  [[nodiscard]] std::unique_lock<std::recursive_mutex> attend() {
    return std::unique_lock{attention_};
  }

  /// Throws unless the job's GPU is the thread's current one, which allocations and events go by.
  void require_own_device() const;

  /// An empty place for a communicator. Its address is stable, because NCCL fills it in late.
  Communicator& open() { return communicators_.emplace_back(); }

  void forget(Communicator& communicator);

  /// Makes one call of NCCL's `function`, and waits until `handle` is ready for the next. Only then
  /// is an operation on its stream.
  template <class Invoke>
  void run(char const* function, ncclComm_t const& handle, Call const& call, Invoke invoke) {
    std::scoped_lock const lock{attention_};
    raise_if_failed();
    check(watchdog_.guard(function, call, options_.timeout + Watchdog::grace, invoke), function,
          call);
    if (handle == nullptr) return;
    auto const describe = [&] { return to_string(call); };
    poll([&] { return status_of(handle, describe) != ncclInProgress; }, describe);
  }

  /// Runs `launch`, which puts an exchange on `stream`, after the last exchange on any stream. NCCL
  /// orders the calls of one communicator, but those of two may deadlock unless the caller does.
  template <class Launch>
  void take_turn(Cuda::StreamRef stream, Launch launch) {
    if (communicators_.size() == 1) return launch();
    stream.wait(last_exchange_);
    launch();
    last_exchange_.record(stream);
  }

  /// Notes that `call` is now on `stream`, so that a timeout can say which call never ended.
  void track(Call const& call, Cuda::StreamRef stream);
  void synchronize(Cuda::StreamRef stream);
  void raise_if_failed() const {
    if (failure_) failure_->raise();
  }
  [[noreturn]] void fail(Failure const& failure);

 private:
  using Clock = Watchdog::Clock;

  struct Tracked {
    Call call;
    Clock::time_point issued;
    Cuda::Event done;
  };

  /// Gives what a wait is for, in words. Only an error asks.
  using Describe = Callback<std::string()>;

  template <class Done>
  void poll(Done done, Describe describe) {
    if (done()) return;
    auto const began = Clock::now();
    while (!done()) {
      watch_peers();
      for (Communicator const& communicator : communicators_) {
        if (communicator.handle != nullptr) status_of(communicator.handle, describe);
      }
      auto const waited = Clock::now() - began;
      if (waited > options_.timeout) {
        fail({ErrorKind::timeout,
              concat("waited ", describe_seconds(options_.timeout), " for ", describe(),
                     ", and aborted NCCL. A rank has stopped or made another call: set check_calls "
                     "to find it, or raise the timeout.")});
      }
      pause_between_polls(waited >= std::chrono::milliseconds{1});
    }
  }

  void watch_peers();
  /// Fails the job if the communicator has an error.
  ncclResult_t status_of(ncclComm_t handle, Describe describe);
  void check(ncclResult_t status, char const* function, Call const& call);
  [[noreturn]] void fail_with(ncclResult_t status, std::string const& where);
  [[nodiscard]] std::string oldest_unfinished() const;

  /// Names a call that is overdue on the GPU. The watchdog asks, because a host that runs ahead of
  /// a stuck collective fills the GPU's queue, and then blocks in some launch without polling.
  std::string find_stall();

  [[nodiscard]] std::size_t oldest_tracked() const {
    return issued_ - std::min(issued_, recent_.size());
  }

  /// Aborts in one NCCL group, so that every kernel is told to stop before any abort waits for it.
  void abort_all() noexcept;

  NcclOptions options_;
  std::shared_ptr<GroupResources<Cuda>> resources_;
  std::function<void()> watch_peers_;
  std::list<Communicator> communicators_;
  Cuda::Event last_exchange_;
  std::optional<Failure> failure_;
  std::string stale_error_;
  std::vector<Tracked> recent_ = std::vector<Tracked>(256);
  std::size_t issued_ = 0;
  std::size_t seen_done_ = 0;
  int device_ = current_device();
  /// Held while the caller's thread calls, tracks, polls or fails, all of which have deadlines.
  std::recursive_mutex attention_;
  Watchdog watchdog_{[this] { return find_stall(); }};
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/nccl/job.ipp>
#endif
