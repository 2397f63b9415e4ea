#include <dlfcn.h>
#include <linux/fcntl.h>
#include <sys/types.h>

#include <cerrno>
#include <cstdarg>

#include "support/file_faults.hpp"

// The C library's own declarations are kept out, because these replace them.

namespace {

std::atomic<test::FileFaults*> active{nullptr};

template <class Result, class... Arguments>
Result call_real(char const* name, Arguments... arguments) {
  return reinterpret_cast<Result (*)(Arguments...)>(::dlsym(RTLD_NEXT, name))(arguments...);
}

template <class Result = int, class... Arguments>
Result intercept(char const* name, bool needs_space, Arguments... arguments) {
  if (test::FileFaults* const faults = active) {
    int const call = ++faults->calls;
    while (faults->stalls) call_real<int>("usleep", 1000U);
    if (call == faults->fatal_call ||
        (faults->persists && needs_space && faults->fatal_call != 0 && call > faults->fatal_call)) {
      constexpr int sigkill = 9;
      if (faults->error == 0) call_real<int>("raise", sigkill);
      errno = faults->error;
      return -1;
    }
  }
  return call_real<Result>(name, arguments...);
}

}  // namespace

void test::inject(FileFaults* faults) { active = faults; }

extern "C" {

int open(char const* path, int flags, ...) {
  if ((flags & O_CREAT) == 0) return call_real<int>("open", path, flags, 0);
  std::va_list rest;
  va_start(rest, flags);
  mode_t const mode = va_arg(rest, mode_t);
  va_end(rest);
  return intercept("open", true, path, flags, mode);
}

ssize_t pwrite(int file, void const* data, size_t bytes, off_t offset) {
  return intercept<ssize_t>("pwrite", true, file, data, bytes, offset);
}

int fsync(int file) { return intercept("fsync", false, file); }
int mkdir(char const* path, mode_t mode) { return intercept("mkdir", true, path, mode); }
int rename(char const* from, char const* to) { return intercept("rename", false, from, to); }
int unlink(char const* path) { return intercept("unlink", false, path); }
int unlinkat(int folder, char const* path, int flags) {
  return intercept("unlinkat", false, folder, path, flags);
}
int remove(char const* path) { return intercept("remove", false, path); }

int renameat2(int from_folder, char const* from, int to_folder, char const* to, unsigned flags) {
  if (test::FileFaults const* const faults = active; faults != nullptr && faults->lacks_exchange) {
    errno = EINVAL;
    return -1;
  }
  return intercept("renameat2", false, from_folder, from, to_folder, to, flags);
}

}  // extern "C"
