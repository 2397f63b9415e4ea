#pragma once

#include <shardlib/comm/mpi/options.hpp>
#include <shardlib/comm/watchdog.hpp>
#include <shardlib/device/host_memory.hpp>

#include <mpi.h>

#include <atomic>
#include <chrono>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

namespace shardlib::detail {

/// One rank's use of MPI, and the only thing that waits for it.
///
/// MPI has no deadlines, so each call is non-blocking and each wait polls. A request that timed out
/// cannot be taken back: its memory is never freed, and the process ends soon after.
class MpiJob : public std::enable_shared_from_this<MpiJob> {
 public:
  explicit MpiJob(MpiOptions const& options);

  /// Initialises MPI unless the program has. It is then finalised when the program exits with 0.
  void start_library();
  static bool is_running();

  [[nodiscard]] MpiOptions const& options() const { return options_; }
  [[nodiscard]] std::optional<Failure> const& failure() const { return failure_; }
  [[nodiscard]] bool has_stray_requests() const {
    return give_up_at_.load() != Clock::time_point::max();
  }

  /// Whether this thread may call MPI. After a plain `MPI_Init`, only the one that called it may.
  [[nodiscard]] bool allows_this_thread() const;

  /// Makes a call that may block, for which only the watchdog has a deadline.
  template <class Invoke>
  void run(char const* function, Call const& call, Invoke invoke) {
    raise_if_failed();
    require_allowed_thread();
    check(watchdog_.guard(function, call, options_.timeout, invoke), function, call);
  }

  /// Calls one of MPI's non-blocking functions, and keeps its request for the next `wait`.
  template <class Function, class... Arguments>
  void post(char const* name, Call const& call, Function function, Arguments... arguments) {
    raise_if_failed();
    require_allowed_thread();
    check(function(arguments..., &requests_.emplace_back().handle), name, call);
  }

  /// Gives the length of the receive that was just posted, because MPI lets a shorter message pass.
  void expect(int bytes) { requests_.back().expected_bytes = bytes; }

  void wait(Call const& call);

  void raise_if_failed() const {
    if (failure_) failure_->raise();
  }

  [[noreturn]] void fail(Failure const& failure);

 private:
  using Clock = Watchdog::Clock;

  /// MPI belongs to the process, so this one flag must too.
  SHARDLIB_PROCESS_WIDE static std::atomic<bool>& is_abandoned() {
    static std::atomic<bool> flag = false;
    return flag;
  }
  static int world_rank();
  void learn_of_library();
  void require_allowed_thread() const;

  /// Whether all requests have ended, or one has failed.
  bool poll();
  void check(int status, char const* function, Call const& call);

  [[nodiscard]] std::string find_stall() const {
    return Clock::now() < give_up_at_.load() ? "" : "a program whose MPI call failed";
  }

  MpiOptions options_;
  struct Request {
    MPI_Request handle = MPI_REQUEST_NULL;
    int expected_bytes = 0;
  };
  std::vector<Request> requests_;
  /// Set by a receive that ended short: the bytes that came, and those that were expected.
  std::optional<std::pair<int, int>> shortfall_;
  int status_ = MPI_SUCCESS;
  int thread_level_ = MPI_THREAD_SERIALIZED;
  std::optional<Failure> failure_;
  std::atomic<Clock::time_point> give_up_at_ = Clock::time_point::max();
  /// Keeps the watchdog running after the last group has gone.
  std::shared_ptr<MpiJob> immortal_;

  Watchdog watchdog_{[this] { return find_stall(); }};
};

/// Host memory that is not freed while MPI may still write to it.
class MpiAllocator final : public Allocator {
 public:
  explicit MpiAllocator(std::shared_ptr<MpiJob> job) : job_{std::move(job)} {}

  void* allocate(std::size_t bytes, NativeStream stream) override {
    return host_.allocate(bytes, stream);
  }
  void deallocate(void* data, std::size_t bytes, NativeStream stream) noexcept override {
    if (!job_->has_stray_requests()) host_.deallocate(data, bytes, stream);
  }

 private:
  std::shared_ptr<MpiJob> job_;
  HostAllocator host_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/mpi/job.ipp>
#endif
