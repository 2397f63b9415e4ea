#pragma once

#include <shardlib/comm/call.hpp>
#include <shardlib/comm/call_history.hpp>

#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

namespace shardlib::detail {

/// Ends the process if a call into another library never returns. No exception can leave such a
/// call, and a launcher can restart a dead process but not a stuck one. It keeps the rank's last
/// calls, since it must print them while the thread that made them is stuck.
class Watchdog {
 public:
  using Clock = std::chrono::steady_clock;

  /// `find_stall` is asked now and then, on the watchdog's thread, for work that is stuck although
  /// no guarded call is. It returns a description, or nothing.
  explicit Watchdog(std::function<std::string()> find_stall = {})
      : find_stall_{std::move(find_stall)}, thread_{[this] { watch(); }} {}
  ~Watchdog() {
    {
      std::lock_guard const lock{mutex_};
      is_stopping_ = true;
    }
    stop_.notify_one();
    thread_.join();
  }

  /// Runs `work`, which calls `function` for the sake of `call`, and returns its result.
  template <class Work>
  auto guard(char const* function, Call const& call, std::chrono::milliseconds limit, Work work) {
    set(Watched{function, call, Clock::now() + limit});
    auto const result = work();
    set(std::nullopt);
    return result;
  }

  /// The rank's number in its first group, for messages.
  void set_rank(int rank) {
    std::lock_guard const lock{mutex_};
    rank_ = rank;
  }

  /// See `CallHistory::print_after`.
  void print_history_after(Failure const& failure) {
    std::lock_guard const lock{mutex_};
    history_.print_after(failure, rank_);
  }

 private:
  struct Watched {
    char const* function;
    Call call;
    Clock::time_point deadline;
  };

  void set(std::optional<Watched> const& watched) {
    std::lock_guard const lock{mutex_};
    watched_ = watched;
    if (watched) history_.note(watched->call);
  }

  void watch() {
    std::unique_lock lock{mutex_};
    while (!stop_.wait_for(lock, std::chrono::milliseconds{100}, [this] { return is_stopping_; })) {
      std::string stuck = !watched_ && find_stall_ ? find_stall_() : "";
      if (watched_ && Clock::now() >= watched_->deadline) {
        stuck = concat(watched_->function, ", in ", watched_->call, ',');
      }
      if (stuck.empty()) continue;
      history_.print_after({ErrorKind::timeout, stuck}, rank_);
      std::fprintf(stderr,
                   "shardlib: %s is stuck past its deadline. Ending the process; look for a rank "
                   "that stopped.\n",
                   stuck.c_str());
      std::_Exit(EXIT_FAILURE);
    }
  }

  std::function<std::string()> find_stall_;
  std::mutex mutex_;
  std::condition_variable stop_;
  bool is_stopping_ = false;
  std::optional<Watched> watched_;
  CallHistory history_;
  int rank_ = 0;
  std::thread thread_;
};

}  // namespace shardlib::detail
