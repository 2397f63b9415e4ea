#pragma once

#include <shardlib/comm/shm/mapping.hpp>
#include <shardlib/core/error.hpp>
#include <shardlib/core/scope.hpp>
#include <shardlib/device/allocator.hpp>

#include <array>
#include <atomic>
#include <csignal>

namespace shardlib {

class Training;

/// While it lives, SIGTERM, SIGUSR1 and a first Ctrl-C only set a flag. So do SIGHUP, SIGUSR2 and
/// SIGXCPU, if they would have ended the process. A second Ctrl-C ends the process as usual.
/// SIGPIPE is ignored, since Ctrl-C also ends whatever reads the output. Give it to the trainer,
/// which then stops every rank after the same step.
///
/// Make one, in `main`. Ranks that `launch` starts afterwards share its flag, even as processes, so
/// a signal to any of them or to their parent is enough.
class StopSignals {
 public:
  /// When the signals are caught.
  enum class When : std::uint8_t {
    /// Signals are caught for as long as the object lives.
    always,
    /// Signals are caught inside `train`. At any other time they end the process.
    while_training,
  };

  /// Installs the process's handlers. The destructor puts the earlier ones back.
  /// @throws UsageError if the process has one already.
  explicit StopSignals(When when = When::always);
  ~StopSignals();

  /// The latest signal's number, or 0.
  [[nodiscard]] int received() const { return flag().signal; }

 private:
  friend class Training;

  struct Flag {
    std::atomic<int> signal;
    std::atomic<int> listeners;
  };

  static constexpr std::array signals{SIGTERM, SIGUSR1, SIGINT, SIGPIPE, SIGHUP, SIGUSR2, SIGXCPU};

  /// Signals are caught during the scope, which must not outlive this object.
  Scope listen() const;

  /// A handler takes no argument of ours, so this is global.
  SHARDLIB_PROCESS_WIDE static std::atomic<Flag*>& current() {
    static constinit std::atomic<Flag*> pointer = nullptr;
    return pointer;
  }
  static void note(int signal);

  [[nodiscard]] Flag& flag() const { return *reinterpret_cast<Flag*>(memory_.data()); }

  detail::Mapping memory_;
  std::array<struct sigaction, signals.size()> earlier_{};
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/train/stop_signals.ipp>
#endif
