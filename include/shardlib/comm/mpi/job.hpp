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

  /// Plain `MPI_Init` lets only its own thread call MPI.
  [[nodiscard]] bool allows_this_thread() const;

  /// Makes a call that may block, for which only the watchdog has a deadline.
  template <class Invoke>
  void run(char const* function, Call const& call, Invoke invoke) {
    raise_if_failed();
    require_allowed_thread();
    check(watchdog_.guard(function, call, options_.timeout, invoke), function, call);
  }

  /// Calls `invoke(MPI_Request*)`, which starts a request for the next `wait`. A receive gives its
  /// `bytes`, because MPI lets a shorter message pass.
  template <class Invoke>
  void post(char const* function, Call const& call, Invoke invoke, int bytes = 0) {
    raise_if_failed();
    require_allowed_thread();
    check(invoke(&requests_.emplace_back(Request{MPI_REQUEST_NULL, bytes}).handle), function, call);
  }

  void wait(Call const& call);

  void raise_if_failed() const {
    if (failure_) failure_->raise();
  }

  [[noreturn]] void fail(Failure const& failure);

 private:
  using Clock = Watchdog::Clock;

  /// How long a process has to unwind and exit.
  static constexpr std::chrono::seconds grace{30};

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
    MPI_Request handle;
    int expected_bytes;
  };
  std::vector<Request> requests_;
  /// Of a receive that has ended: the bytes that came, and the greater number that was expected.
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

  SHARDLIB_BODY void* allocate(std::size_t bytes, NativeStream stream) override;
  SHARDLIB_BODY void deallocate(void* data, std::size_t bytes,
                                NativeStream stream) noexcept override;

 private:
  std::shared_ptr<MpiJob> job_;
  HostAllocator host_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/mpi/job.ipp>
#endif
