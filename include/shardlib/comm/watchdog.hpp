#pragma once

#include <shardlib/comm/call.hpp>

#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <optional>
#include <thread>

namespace shardlib::detail {

/// Ends the process if a call into another library never returns. No exception can leave such a
/// call, and a launcher can restart a dead process but not a stuck one.
class Watchdog {
 public:
  using Clock = std::chrono::steady_clock;

  Watchdog() : thread_{[this] { watch(); }} {}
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

 private:
  struct Watched {
    char const* function;
    Call call;
    Clock::time_point deadline;
  };

  void set(std::optional<Watched> const& watched) {
    std::lock_guard const lock{mutex_};
    watched_ = watched;
  }

  void watch() {
    std::unique_lock lock{mutex_};
    while (!stop_.wait_for(lock, std::chrono::milliseconds{100}, [this] { return is_stopping_; })) {
      if (!watched_ || Clock::now() < watched_->deadline) continue;
      std::fputs(concat("shardlib: ", watched_->function, " is stuck past its deadline, in ",
                        watched_->call, ". Ending the process; look for a rank that stopped.\n")
                     .c_str(),
                 stderr);
      std::_Exit(EXIT_FAILURE);
    }
  }

  std::mutex mutex_;
  std::condition_variable stop_;
  bool is_stopping_ = false;
  std::optional<Watched> watched_;
  std::thread thread_;
};

}  // namespace shardlib::detail
