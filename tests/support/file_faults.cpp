#include <dlfcn.h>
#include <linux/fcntl.h>
#include <sys/types.h>

#include <cerrno>
#include <cstdarg>
#include <initializer_list>

#include "support/file_faults.hpp"
#include "support/nfs_model.hpp"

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

/// A call that only looks a path up.
template <class Result = int, class... Arguments>
Result look(char const* name, Result failure, char const* path, Arguments... arguments) {
  char const* const real = test::nfs::look_up(path);
  if (real != nullptr) return call_real<Result>(name, real, arguments...);
  errno = ENOENT;
  return failure;
}

/// A call that removes a name, which this host must first find.
int take_away(char const* name, char const* path) {
  char const* const real = test::nfs::look_up(path);
  if (real == nullptr) {
    errno = ENOENT;
    return -1;
  }
  int const result = intercept(name, false, real);
  int const error = errno;
  test::nfs::note_changed(path);
  errno = error;
  return result;
}

}  // namespace

void test::inject(FileFaults* faults) { active = faults; }

extern "C" {

int open(char const* path, int flags, ...) {
  if ((flags & O_CREAT) == 0) {
    int const file = look("open", -1, path, flags, 0);
    if (file >= 0) test::nfs::note_opened(path);
    return file;
  }
  test::nfs::note_changed(path);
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
int sync_file_range(int file, off_t offset, off_t bytes, unsigned flags) {
  constexpr unsigned wait_before = 1;
  test::FileFaults* const faults = active;
  if (faults == nullptr || flags != wait_before || !faults->has_lost_page.exchange(false))
    return call_real<int>("sync_file_range", file, offset, bytes, flags);
  errno = EIO;
  return -1;
}
int mkdir(char const* path, mode_t mode) {
  test::nfs::note_changed(path);
  return intercept("mkdir", true, path, mode);
}
int rename(char const* from, char const* to) {
  for (char const* const path : {from, to}) test::nfs::note_changed(path);
  return intercept("rename", false, from, to);
}
int unlink(char const* path) { return take_away("unlink", path); }

// The library lists folders through the C++ library, which uses one of these two.
int openat(int folder, char const* path, int flags, ...) {
  if (path[0] == '/' && (flags & O_CREAT) == 0) return open(path, flags);
  std::va_list rest;
  va_start(rest, flags);
  mode_t const mode = va_arg(rest, mode_t);
  va_end(rest);
  return call_real<int>("openat", folder, path, flags, mode);
}

void* opendir(char const* path) {
  void* const folder = look<void*>("opendir", nullptr, path);
  if (folder != nullptr) test::nfs::note_opened(path);
  return folder;
}

int stat(char const* path, void* status) { return look("stat", -1, path, status); }
int lstat(char const* path, void* status) { return look("lstat", -1, path, status); }

// fcntl.h has a struct of this name.
int lock_file(int file, int operation) asm("flock");
int lock_file(int file, int operation) {
  return test::nfs::is_mounted() ? 0 : call_real<int>("flock", file, operation);
}

int unlinkat(int folder, char const* path, int flags) {
  return intercept("unlinkat", false, folder, path, flags);
}
int remove(char const* path) { return intercept("remove", false, path); }

int linkat(int from_folder, char const* from, int to_folder, char const* to, int flags) {
  if (test::FileFaults const* const faults = active; faults != nullptr && faults->lacks_exchange) {
    errno = EPERM;
    return -1;
  }
  return call_real<int>("linkat", from_folder, from, to_folder, to, flags);
}

int renameat2(int from_folder, char const* from, int to_folder, char const* to, unsigned flags) {
  if (test::FileFaults const* const faults = active;
      test::nfs::is_mounted() || (faults != nullptr && faults->lacks_exchange)) {
    errno = EINVAL;
    return -1;
  }
  return intercept("renameat2", false, from_folder, from, to_folder, to, flags);
}

}  // extern "C"
