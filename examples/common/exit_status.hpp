#pragma once

#include <shardlib/core/error.hpp>

#include <poll.h>
#include <unistd.h>

#include <cstdio>
#include <exception>

namespace examples {

/// A process that is a rank calls this itself, since its parent never hears of its output.
inline void require_output_written() {
  if (std::fflush(stdout) == 0 && std::ferror(stdout) == 0) return;
  // A reader that has left, as tee does at Ctrl-C, wants no more.
  pollfd output{STDOUT_FILENO, 0, 0};
  if (::poll(&output, 1, 0) > 0 && (output.revents & (POLLERR | POLLHUP)) != 0) return;
  throw sl::FileError(
      "some of the standard output could not be written. Free some space, or send it elsewhere.");
}

/// Runs a program's `main`, which returns its status, and prints any error on a line of its own.
template <class Main>
int exit_status_of(Main main) {
  auto const fail = [](std::string_view message) {
    std::fprintf(stderr, "error: %s\n", sl::printable(message).c_str());
    return 1;
  };
  try {
    int const status = main();
    require_output_written();
    return status;
  } catch (sl::Error const& error) {
    return fail(error.message());
  } catch (std::exception const& error) {
    return fail(error.what());
  }
}

}  // namespace examples
