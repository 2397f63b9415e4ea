#pragma once

#include <shardlib/comm/trace.hpp>
#include <shardlib/train/progress.hpp>

#include <csignal>
#include <cstdio>
#include <exception>

#include "common/exit_status.hpp"

namespace examples {

/// Outputs whose failure is no reason to lose the run's others, and so is thrown last.
class LateFailure {
 public:
  template <class Work>
  void attempt(Work work) {
    try {
      work();
    } catch (sl::FileError const&) {
      if (!first_) first_ = std::current_exception();
    }
  }

  /// Collective.
  void finish_trace(sl::Trace& trace, bool prints) {
    attempt([&] {
      std::string const line = to_string(trace.finish());
      if (prints) std::printf("trace: %s\n", line.c_str());
    });
  }

  /// Collective.
  void raise(sl::HostChannel const& host) const {
    host.together("the outputs", [&] {
      if (first_) std::rethrow_exception(first_);
      require_output_written();
    });
  }

 private:
  std::exception_ptr first_;
};

template <class Main>
int run_trainer(Main main) {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  std::signal(SIGPIPE, SIG_IGN);  // a reader that has gone must not cost the run its outputs
  return exit_status_of([&] {
    try {
      main();
    } catch (...) {
      sl::Progress::erase();
      throw;
    }
    return 0;
  });
}

}  // namespace examples
