#pragma once

#include <shardlib/comm/call.hpp>
#include <shardlib/core/awake_clock.hpp>

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

namespace shardlib::detail {

/// Runs between two polls. A sleep lets others have the core, but a yield keeps a short wait short.
inline void pause_between_polls(bool may_sleep) {
  if (may_sleep) return std::this_thread::sleep_for(std::chrono::microseconds{50});
  std::this_thread::yield();
}

/// Ends the process if a call into another library never returns. No exception can leave such a
/// call, and a launcher can restart a dead process but not a stuck one. It keeps the rank's last
/// calls, since it must print them while the thread that made them is stuck.
class Watchdog {
 public:
  using Clock = AwakeClock;

  /// How long past a deadline a call may block, or a failed process may take to exit.
  static constexpr std::chrono::seconds grace{30};

  /// `find_stall` is asked now and then, on the watchdog's thread, for work that is stuck although
  /// no guarded call is. It returns a description, or nothing.
  explicit Watchdog(std::function<std::string()> find_stall = {})
      : find_stall_{std::move(find_stall)}, thread_{[this] { watch(); }} {}
  ~Watchdog();

  /// Runs `work`, which calls `function` for the sake of `call`, and returns its result.
  template <class Work>
  auto guard(char const* function, Call const& call, std::chrono::milliseconds limit, Work work) {
    set(Watched{function, call, Clock::now() + limit});
    auto const result = work();
    set(std::nullopt);
    return result;
  }

  /// The rank's number in its first group, for messages.
  void set_rank(int rank);

  /// See `CallHistory::print_after`.
  void print_history_after(Failure const& failure);

 private:
  struct Watched {
    char const* function;
    Call call;
    Clock::time_point deadline;
  };

  void set(std::optional<Watched> const& watched);
  void watch();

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

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/watchdog.ipp>
#endif
