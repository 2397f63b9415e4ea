#pragma once

#include <shardlib/comm/shm/counter.hpp>
#include <shardlib/core/error.hpp>

#include <array>
#include <atomic>
#include <optional>

namespace shardlib::detail {

/// What all ranks of a job on one host see: who is there, and the first thing that went wrong.
/// Zeroed memory is a fresh board.
class Board {
 public:
  static constexpr int max_ranks = 1024;

  /// The values of a rank's `life`.
  static constexpr std::uint32_t running = 1;
  static constexpr std::uint32_t finished = 2;

  Counter& life(int rank) { return lives_.at(static_cast<std::size_t>(rank)); }

  /// Keeps only the first failure: the later ones are its consequences.
  void report(Failure const& failure);
  [[nodiscard]] std::optional<Failure> failure() const;

  /// For a failure that is found where nothing can throw. If it is the first, the launch throws it.
  void report_unseen(Failure const& failure);
  [[nodiscard]] bool has_unseen_failure() const { return has_unseen_failure_; }

 private:
  enum class State : std::uint32_t { healthy, reporting, failed };

  std::atomic<State> state_;
  std::atomic<bool> has_unseen_failure_;
  ErrorKind kind_;
  std::size_t length_;
  std::array<char, 4000> message_;
  std::array<Counter, max_ranks> lives_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/shm/board.ipp>
#endif
