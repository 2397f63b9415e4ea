#pragma once

#include <shardlib/comm/trace.hpp>
#include <shardlib/train/progress.hpp>

#include <cstdio>
#include <exception>

namespace examples {

/// Collective. A trace that cannot be written is no reason to lose the run's other outputs.
inline void finish_trace(sl::Trace& trace, bool prints) {
  std::string line;
  try {
    line = to_string(trace.finish());
  } catch (sl::FileError const& error) {
    line = error.message();
  }
  if (prints) std::printf("trace: %s\n", line.c_str());
}

/// Runs a trainer's `main`, and prints any error on a line of its own.
template <class Main>
int exit_status_of(Main main) {
  auto const fail = [](std::string_view message) {
    sl::Progress::erase();
    std::fprintf(stderr, "error: %s\n", sl::printable(message).c_str());
    return 1;
  };
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  try {
    main();
    return 0;
  } catch (sl::Error const& error) {
    return fail(error.message());
  } catch (std::exception const& error) {
    return fail(error.what());
  }
}

}  // namespace examples
