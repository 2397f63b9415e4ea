#pragma once

#include <shardlib/comm/shm/job.hpp>
#include <shardlib/comm/transport.hpp>

#include <sched.h>

#include <vector>

namespace shardlib::detail {

SHARDLIB_BODY void Job::start() {
  board().life(rank_).raise_to(Board::running);
  Call const call = host_call("the start of the job");
  for (int peer = 0; peer < settings_.ranks; ++peer) {
    wait_for(peer, board().life(peer), Board::running, call);
  }
}

SHARDLIB_BODY void Job::wait(Counter& counter, std::uint32_t target, Awaited const& awaited) {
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

SHARDLIB_BODY void Job::wait_for(int peer, Counter& counter, std::uint32_t target,
                                 Call const& call) {
  wait(counter, target,
       {call, [&](int other) { return other == peer && !counter.has_reached(target); }});
}

SHARDLIB_BODY void Job::look_for_failures() {
  raise_if_failed();
  auto const now = Clock::now();
  if (now - looked_.load() < watch_interval) return;
  looked_ = now;
  watch(now, {host_call("a wait for its GPU"), [](int /*peer*/) { return false; }});
}

SHARDLIB_BODY void Job::fail(Failure const& failure) const {
  board().report(failure);
  raise_if_failed();
  failure.raise();
}

SHARDLIB_BODY void Job::raise_if_failed() const {
  if (auto const failure = board().failure()) {
    history_.print_after(*failure, rank_);
    failure->raise();
  }
}

SHARDLIB_BODY void Job::begin(Call const& call) {
  history_.note(call);
  raise_if_failed();
}

SHARDLIB_BODY void Job::watch(Clock::time_point began, Awaited const& awaited) const {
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

SHARDLIB_BODY bool Job::spin(Counter const& counter, std::uint32_t target) const {
  for (int round = 0; round < spin_rounds_; ++round) {
    for (int i = 0; i < 64; ++i) {
      if (counter.has_reached(target)) return true;
      relax_processor();
    }
    if (round >= 4) ::sched_yield();  // in case the peer is waiting for this core
  }
  return false;
}

SHARDLIB_BODY int Job::usable_cores() {
  cpu_set_t cores;
  return ::sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

}  // namespace shardlib::detail
