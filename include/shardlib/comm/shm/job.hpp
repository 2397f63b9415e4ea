#pragma once

#include <shardlib/comm/call_history.hpp>
#include <shardlib/comm/shm/board.hpp>
#include <shardlib/comm/shm/mapping.hpp>
#include <shardlib/comm/transport.hpp>

#include <sched.h>

#include <atomic>
#include <chrono>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace shardlib::detail {

struct JobSettings {
  int ranks;
  std::chrono::milliseconds timeout;
  bool zero_copy;
  std::size_t chunk_bytes;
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
  using Clock = std::chrono::steady_clock;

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
  void start() {
    board().life(rank_).raise_to(Board::running);
    Call const call = host_call("the start of the job");
    for (int peer = 0; peer < settings_.ranks; ++peer) {
      wait_for(peer, board().life(peer), Board::running, call);
    }
  }

  void wait(Counter& counter, std::uint32_t target, Awaited const& awaited) {
    if (spin(counter, target)) return;
    auto const began = Clock::now();
    for (auto looked = began; !counter.has_reached(target);) {
      counter.sleep(target, watch_interval);
      if (auto const now = Clock::now(); now - looked >= watch_interval) {
        looked = now;
        if (!counter.has_reached(target)) watch(began, awaited);
      }
    }
  }

  /// A wait that one rank alone can end.
  void wait_for(int peer, Counter& counter, std::uint32_t target, Call const& call) {
    wait(counter, target,
         {call, [&](int other) { return other == peer && !counter.has_reached(target); }});
  }

  /// During a wait that is not ours. With no parent to report a death, someone has to look.
  void look_for_failures() {
    raise_if_failed();
    auto const now = Clock::now();
    if (now - looked_.load() < watch_interval) return;
    looked_ = now;
    watch(now, {host_call("a wait for its GPU"), [](int /*peer*/) { return false; }});
  }

  /// Ends the job for every rank, and throws whatever ended it first.
  [[noreturn]] void fail(Failure const& failure) const {
    board().report(failure);
    raise_if_failed();
    failure.raise();
  }

  void raise_if_failed() const {
    if (auto const failure = board().failure()) {
      history_.print_after(*failure, rank_);
      failure->raise();
    }
  }

  /// Before each call.
  void begin(Call const& call) {
    history_.note(call);
    raise_if_failed();
  }

 protected:
  /// Whether a rank that has started is still there.
  [[nodiscard]] virtual bool is_alive(int rank) const = 0;

  /// Called now and then during a long wait. It may report a failure to the board.
  virtual void look_outside() const {}

  /// Throws if the wait that started at `began` can no longer end, or has taken too long.
  void watch(Clock::time_point began, Awaited const& awaited) const {
    look_outside();
    raise_if_failed();
    for (int peer = 0; peer < settings_.ranks; ++peer) {
      // Its life is read first, so that a rank which does its part and then ends is not blamed.
      Counter const& life = board().life(peer);
      if (life.value() == Board::finished && awaited.is_absent(peer)) {
        fail({ErrorKind::rank_failed,
              concat("rank ", peer, " finished without joining ", awaited.call, ", where rank ",
                     rank_, " waits for it. Every rank must make the same calls.")});
      }
      if (life.value() == Board::running && !is_alive(peer) && life.value() == Board::running) {
        fail({ErrorKind::rank_failed,
              concat("rank ", peer, " died while rank ", rank_, " was in ", awaited.call,
                     ". Look for a crash or a kill, by the out-of-memory killer for one.")});
      }
    }
    if (Clock::now() - began < settings_.timeout) return;
    std::vector<int> absent;
    for (int peer = 0; peer < settings_.ranks; ++peer) {
      if (awaited.is_absent(peer)) absent.push_back(peer);
    }
    if (absent.empty()) return;
    fail({ErrorKind::timeout,
          concat("rank ", rank_, " waited ", describe_seconds(settings_.timeout), " in ",
                 awaited.call, " for ", absent.size() == 1 ? "rank " : "ranks ", join(absent),
                 ". Check that every rank makes this call, or raise the timeout.")});
  }

 private:
  /// Waking from sleep takes tens of microseconds, so a rank with a core of its own spins first.
  [[nodiscard]] bool spin(Counter const& counter, std::uint32_t target) const {
    for (int round = 0; round < spin_rounds_; ++round) {
      for (int i = 0; i < 64; ++i) {
        if (counter.has_reached(target)) return true;
        relax_processor();
      }
      if (round >= 4) ::sched_yield();  // in case the peer is waiting for this core
    }
    return false;
  }

  static int usable_cores() {
    cpu_set_t cores;
    return ::sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : 1;
  }

  std::shared_ptr<Mapping> board_;
  int rank_;
  mutable CallHistory history_;

  JobSettings settings_;
  std::atomic<Clock::time_point> looked_{Clock::now()};
  int spin_rounds_ = settings_.ranks <= usable_cores() ? 128 : 1;
};

}  // namespace shardlib::detail
