#pragma once

#include <shardlib/comm/call.hpp>
#include <shardlib/comm/shm/board.hpp>
#include <shardlib/comm/shm/mapping.hpp>
#include <shardlib/core/awake_clock.hpp>
#include <shardlib/core/callback.hpp>

#include <atomic>
#include <chrono>
#include <memory>
#include <span>

namespace shardlib::detail {

/// All ranks of a job have the same. See `LaunchOptions`.
struct JobSettings {
  int ranks;
  std::chrono::milliseconds timeout;
  bool zero_copy = true;
  std::size_t chunk_bytes = 0;
};

/// What a wait is for. It is consulted only when the wait is slow or fails.
struct Awaited {
  Call const& call;
  /// Whether a rank of the job has yet to do its part.
  Callback<bool(int)> is_absent;
};

/// One rank's place among the ranks of a host. It is the only thing that waits for them.
class Job {
 public:
  using Clock = AwakeClock;

  /// How often a sleeping rank looks at the board, the other ranks and the deadline.
  static constexpr std::chrono::milliseconds watch_interval{100};

  Job(std::shared_ptr<Mapping> board, int rank, JobSettings const& settings)
      : board_{std::move(board)}, rank_{rank}, settings_{settings} {}
  Job(Job const&) = delete;
  Job& operator=(Job const&) = delete;
  virtual ~Job() = default;

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] JobSettings const& settings() const { return settings_; }
  [[nodiscard]] Board& board() const { return *reinterpret_cast<Board*>(board_->data()); }

  /// New memory for `members`, which have all just met in `call`. The first of them creates it.
  virtual std::shared_ptr<Mapping> share(std::size_t bytes, std::span<int const> members,
                                         Call const& call) = 0;

  /// Waits until every rank has arrived.
  void start();
  void wait(Counter& counter, std::uint32_t target, Awaited const& awaited);

  /// Waits for a counter that only `peer` raises.
  void wait_for(int peer, Counter& counter, std::uint32_t target, Call const& call);

  /// Throws if a rank has failed or died. A wait for a GPU polls it, as no parent may be watching.
  void look_for_failures();

  /// Ends the job for every rank, and throws whatever ended it first.
  [[noreturn]] void fail(Failure const& failure) const;
  void raise_if_failed() const;

  /// Every call of a transport starts here.
  void begin(Call const& call);

 protected:
  /// Whether a rank that has started is still there.
  [[nodiscard]] virtual bool is_alive(int rank) const = 0;

  /// Called now and then during a long wait. It may report a failure to the board.
  virtual void look_outside() const {}

  /// Throws if the wait that started at `began` can no longer end, or has taken too long.
  void watch(Clock::time_point began, Awaited const& awaited) const;

 private:
  /// Waking from sleep takes tens of microseconds, so a rank with a core of its own spins first.
  [[nodiscard]] bool spin(Counter const& counter, std::uint32_t target) const;
  static int usable_cores();

  std::shared_ptr<Mapping> board_;
  int rank_;
  mutable CallHistory history_;
  JobSettings settings_;
  std::atomic<Clock::time_point> looked_{Clock::now()};
  int spin_rounds_ = settings_.ranks <= usable_cores() ? 128 : 1;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/shm/job.ipp>
#endif
