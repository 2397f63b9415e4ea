#pragma once

#include <shardlib/comm/trace.hpp>
#include <shardlib/train/progress.hpp>

#include <csignal>
#include <cstdio>
#include <exception>
#include <filesystem>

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

inline bool has_export(std::filesystem::path const& folder) {
  return !folder.empty() &&
         (exists(folder / "model.safetensors") || exists(folder / "model.safetensors.index.json"));
}

/// Collective. A run that has diverged must not replace an earlier export.
inline void require_fit_to_export(sl::HostChannel const& host, double last_loss,
                                  std::filesystem::path const& folder) {
  host.together("the export", [&] {
    if (sl::is_finite(last_loss) || !has_export(folder)) return;
    throw sl::UsageError("the last loss is not finite, so the model in '", folder.string(),
                         "' is kept. Lower --lr, or export to a new folder.");
  });
}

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
