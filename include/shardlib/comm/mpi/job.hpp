#pragma once

#include <shardlib/comm/watchdog.hpp>
#include <shardlib/device/host_memory.hpp>

#include <mpi.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <memory>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

namespace shardlib {

/// Every rank gives the same options. Subgroups inherit them.
struct MpiOptions {
  /// How long a call may take before the job ends.
  std::chrono::milliseconds timeout = std::chrono::minutes{10};
  /// Compare every call across ranks, as set-up always does. Each then costs one more exchange.
  bool check_calls = false;
  /// A subgroup whose ranks are all on one host uses shared memory instead of MPI.
  bool shared_memory_subgroups = true;
  /// A hint: the bytes that `Ordered` stages for one peer at a time. Zero picks a size.
  std::size_t chunk_bytes = 0;
  /// Longer transfers are cut into messages of this size. MPI counts with an `int`.
  std::size_t max_message_bytes = std::size_t{1} << 30;
};

namespace detail {

/// One rank's use of MPI, and the only thing that waits for it.
///
/// MPI has no deadlines, so each call is non-blocking and each wait polls. A request that timed out
/// cannot be taken back: its memory is never freed, and the process ends soon after.
class MpiJob : public std::enable_shared_from_this<MpiJob> {
 public:
  explicit MpiJob(MpiOptions const& options) : options_{options} {
    require_timeout(options.timeout);
    if (options.max_message_bytes < 1 || options.max_message_bytes > std::size_t{1} << 30) {
      throw UsageError("max_message_bytes is ", options.max_message_bytes, ". Use 1 to 2^30.");
    }
    if (is_running()) learn_of_library();
  }

  /// Initialises MPI unless the program has. It is then finalised when the program exits with 0.
  void start_library() {
    if (is_running()) return;
    int has_ended = 0;
    MPI_Finalized(&has_ended);
    if (has_ended != 0) throw UsageError("MPI has been finalised. Make groups before that.");
    int provided = 0;
    run("MPI_Init_thread", host_call("the start of MPI"),
        [&] { return MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided); });
    learn_of_library();
    static std::chrono::milliseconds const timeout = options_.timeout;
    // The peers of a rank that failed may never get there, and its exit makes the launcher end
    // them.
    auto const finalise = [](int status, void* /*unused*/) {
      if (status != 0 || !is_running() || is_abandoned()) return;
      Watchdog watchdog;
      watchdog.set_rank(world_rank());
      watchdog.guard("MPI_Finalize", host_call("the end of the program"), timeout, MPI_Finalize);
    };
    ::on_exit(finalise, nullptr);
  }

  static bool is_running() {
    int has_begun = 0;
    int has_ended = 0;
    MPI_Initialized(&has_begun);
    MPI_Finalized(&has_ended);
    return has_begun != 0 && has_ended == 0;
  }

  [[nodiscard]] MpiOptions const& options() const { return options_; }
  [[nodiscard]] std::optional<Failure> const& failure() const { return failure_; }
  [[nodiscard]] bool has_stray_requests() const {
    return give_up_at_.load() != Clock::time_point::max();
  }

  /// Plain `MPI_Init` lets only its own thread call MPI.
  [[nodiscard]] bool allows_this_thread() const {
    int is_allowed = 1;
    if (thread_level_ < MPI_THREAD_SERIALIZED) MPI_Is_thread_main(&is_allowed);
    return is_allowed != 0;
  }

  /// Makes a call that may block, for which only the watchdog has a deadline.
  template <class Invoke>
  void run(char const* function, Call const& call, Invoke invoke) {
    raise_if_failed();
    require_allowed_thread();
    check(watchdog_.guard(function, call, options_.timeout, invoke), function, call);
  }

  /// Calls `invoke(MPI_Request*)`, which starts a request for the next `wait`.
  template <class Invoke>
  void post(char const* function, Call const& call, Invoke invoke) {
    raise_if_failed();
    require_allowed_thread();
    check(invoke(&requests_.emplace_back(MPI_REQUEST_NULL)), function, call);
  }

  void wait(Call const& call) {
    raise_if_failed();
    auto const began = Clock::now();
    while (!watchdog_.guard("MPI_Test", call, options_.timeout + grace, [&] { return poll(); })) {
      auto const waited = Clock::now() - began;
      if (waited > options_.timeout) {
        fail({ErrorKind::timeout,
              concat("waited ", describe_seconds(options_.timeout), " in ", call,
                     " over MPI. A rank has stopped, lost its link or made another call: check the "
                     "other ranks and the network, set check_calls, or raise the timeout.")});
      }
      // Transfers advance only while this polls, so it sleeps only once it is plainly just waiting.
      waited < std::chrono::milliseconds{200}
          ? std::this_thread::yield()
          : std::this_thread::sleep_for(std::chrono::microseconds{50});
    }
    check(std::exchange(status_, MPI_SUCCESS), "a transfer", call);
  }

  void raise_if_failed() const {
    if (failure_) failure_->raise();
  }

  [[noreturn]] void fail(Failure const& failure) {
    failure_ = failure;
    watchdog_.print_history_after(failure);
    if (!requests_.empty()) {
      is_abandoned() = true;
      give_up_at_ = Clock::now() + grace;
      immortal_ = shared_from_this();
    }
    failure.raise();
  }

 private:
  using Clock = Watchdog::Clock;

  /// How long a process has to unwind and exit.
  static constexpr std::chrono::seconds grace{30};

  /// MPI belongs to the process, so this one flag must too.
  static std::atomic<bool>& is_abandoned() {
    static std::atomic<bool> flag = false;
    return flag;
  }

  static int world_rank() {
    int rank = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    return rank;
  }

  void learn_of_library() {
    watchdog_.set_rank(world_rank());
    MPI_Query_thread(&thread_level_);
  }

  void require_allowed_thread() const {
    if (allows_this_thread()) return;
    throw UsageError(
        "MPI was initialised for one thread, and this is another. Call MPI_Init_thread with "
        "MPI_THREAD_SERIALIZED, or use the group on that thread.");
  }

  /// Whether all requests have ended, or one has failed.
  bool poll() {
    while (!requests_.empty()) {
      int is_done = 0;
      status_ = MPI_Test(&requests_.back(), &is_done, MPI_STATUS_IGNORE);
      if (status_ != MPI_SUCCESS) return true;
      if (is_done == 0) return false;
      requests_.pop_back();
    }
    return true;
  }

  void check(int status, char const* function, Call const& call) {
    if (status == MPI_SUCCESS) return;
    std::array<char, MPI_MAX_ERROR_STRING> text{};
    int length = 0;
    MPI_Error_string(status, text.data(), &length);
    fail(
        {ErrorKind::transport, concat("MPI failed in ", function, " for ", call, ": ", text.data(),
                                      ". Look for a rank that failed first, or set check_calls.")});
  }

  [[nodiscard]] std::string find_stall() const {
    return Clock::now() < give_up_at_.load() ? "" : "a program whose MPI call failed";
  }

  MpiOptions options_;
  std::vector<MPI_Request> requests_;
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

}  // namespace detail
}  // namespace shardlib
