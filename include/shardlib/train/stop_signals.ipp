#pragma once

#include <shardlib/train/stop_signals.hpp>

namespace shardlib {

SHARDLIB_BODY StopSignals::StopSignals(When when)
    : memory_{sizeof(Flag), detail::create_memory_file(sizeof(Flag))} {
  flag().listeners = when == When::always ? 1 : 0;
  Flag* none = nullptr;
  if (!current().compare_exchange_strong(none, &flag())) {
    throw UsageError(
        "a process has one set of signal handlers. Share its StopSignals among ranks.");
  }
  for (std::size_t i = 0; i < signals.size(); ++i) {
    ::sigaction(signals[i], nullptr, &earlier_[i]);
    // Under nohup, say, a hang-up stays ignored.
    bool const yields = signals[i] == SIGHUP || signals[i] == SIGUSR2 || signals[i] == SIGXCPU;
    if (yields && earlier_[i].sa_handler != SIG_DFL) continue;
    struct sigaction action{};
    action.sa_handler = signals[i] == SIGPIPE ? SIG_IGN : note;
    action.sa_flags = static_cast<int>(SA_RESTART | (signals[i] == SIGINT ? SA_RESETHAND : 0));
    ::sigaction(signals[i], &action, nullptr);
  }
}

SHARDLIB_BODY StopSignals::~StopSignals() {
  for (std::size_t i = 0; i < signals.size(); ++i) ::sigaction(signals[i], &earlier_[i], nullptr);
  current() = nullptr;
}

SHARDLIB_BODY Scope StopSignals::listen() const {
  ++flag().listeners;
  return Scope{[this] { --flag().listeners; }};
}

SHARDLIB_BODY void StopSignals::note(int signal) {
  Flag* const target = current();
  if (target != nullptr && target->listeners > 0) {
    target->signal = signal;
  } else {
    std::signal(signal, SIG_DFL);
    std::raise(signal);
  }
}

}  // namespace shardlib
