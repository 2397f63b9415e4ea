#pragma once

#include <shardlib/comm/watchdog.hpp>

#include <cstdio>
#include <cstdlib>

namespace shardlib::detail {

SHARDLIB_BODY Watchdog::~Watchdog() {
  {
    std::lock_guard const lock{mutex_};
    is_stopping_ = true;
  }
  stop_.notify_one();
  thread_.join();
}

SHARDLIB_BODY void Watchdog::set_rank(int rank) {
  std::lock_guard const lock{mutex_};
  rank_ = rank;
}

SHARDLIB_BODY void Watchdog::print_history_after(Failure const& failure) {
  std::lock_guard const lock{mutex_};
  history_.print_after(failure, rank_);
}

SHARDLIB_BODY void Watchdog::set(std::optional<Watched> const& watched) {
  std::lock_guard const lock{mutex_};
  watched_ = watched;
  if (watched) history_.note(watched->call);
}

SHARDLIB_BODY void Watchdog::watch() {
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

}  // namespace shardlib::detail
