#pragma once

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <string>

namespace cuda_double {

template <class... Parts>
std::string concat(Parts const&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

inline void report(std::string const& message) {
  std::fprintf(stderr, "cuda_double[%d]: %s\n", getpid(), message.c_str());
}

[[noreturn]] inline void die(std::string const& message) {
  report(message);
  std::abort();
}

}  // namespace cuda_double
