#pragma once

#include <shardlib/core/hash.hpp>
#include <shardlib/device/host_id.hpp>
#include <shardlib/device/host_memory.hpp>
#include <shardlib/storage/file_lock.hpp>

#include <fcntl.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <random>

namespace shardlib::detail {

inline constexpr std::chrono::milliseconds lock_beat{500};

/// Reads who holds a lock. NFS shows another host's writes only to a file that is opened afresh.
inline std::string lock_record(Path const& path) {
  std::array<char, 128> text{};
  Descriptor const file{::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
  ssize_t const bytes = file ? ::read(file.get(), text.data(), text.size()) : 0;
  return {text.data(), static_cast<std::size_t>(std::max<ssize_t>(bytes, 0))};
}

/// Text that is equal for processes that can see each other's ids.
inline std::string process_space() {
  struct stat space{};
  ::stat("/proc/self/ns/pid", &space);
  return concat(mix(host_id(), space.st_ino), ' ');
}

inline bool has_ended_here(std::string const& record) {
  std::string const here = process_space();
  if (!record.starts_with(here)) return false;
  std::string const process =
      record.substr(here.size(), record.find(' ', here.size()) - here.size());
  if (!is_present("/proc/self/status")) return false;
  std::string const state = read_after("/proc/" + process + "/status", "State:").value_or("X");
  return state.find("zombie") != std::string::npos || state == "X";
}

inline bool has_live_holder(Path const& path) {
  std::string const record = lock_record(path);
  // An empty file is one that its holder is just about to write, or never did.
  for (auto left = record.empty() ? lock_beat / 5 : lock_beat * 10;
       left.count() > 0 && !has_ended_here(record); left -= lock_beat / 10) {
    std::this_thread::sleep_for(lock_beat / 10);
    if (lock_record(path) != record) return is_present(path);
  }
  return false;
}

inline bool is_at(Descriptor const& file, Path const& path) {
  struct stat opened{};
  struct stat named{};
  return ::fstat(file.get(), &opened) == 0 && ::lstat(path.c_str(), &named) == 0 &&
         opened.st_ino == named.st_ino;
}

SHARDLIB_BODY std::unique_ptr<FileLock> FileLock::try_to_take(Path const& path) {
  constexpr int flags = O_RDWR | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK;
  for (int attempt = 0; attempt < 8; ++attempt) {
    Descriptor file{::open(path.c_str(), flags | O_CREAT | O_EXCL, 0666)};
    bool const is_new = bool{file};
    if (!is_new && errno != EEXIST) fail_to("write in the folder", path.parent_path());
    if (!is_new) {
      revalidate(path.parent_path());
      file = Descriptor{::open(path.c_str(), flags)};
    }
    if (!file && errno != ENOENT) fail_to("lock", path);
    if (!file) continue;
    if (::flock(file.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
      // A process that was killed keeps its lock for as long as it takes to free its memory.
      std::this_thread::sleep_for(lock_beat / 10);
      continue;
    }
    if (!is_new && has_live_holder(path)) return nullptr;
    if (is_at(file, path)) return std::unique_ptr<FileLock>{new FileLock{path, std::move(file)}};
  }
  return nullptr;
}

SHARDLIB_BODY FileLock::FileLock(Path path, Descriptor file)
    : path_{std::move(path)},
      file_{std::move(file)},
      holder_{concat(process_space(), ::getpid(), ' ', std::random_device{}(), ' ')} {
  if (!write_record()) {
    int const code = errno;
    ::unlink(path_.c_str());
    fail_to("write in the folder", path_.parent_path(), code);
  }
  try {
    heart_ = std::thread{[this] { beat(); }};
  } catch (std::system_error const& error) {
    ::unlink(path_.c_str());
    throw SystemError("cannot start the thread that keeps the lock ", quote_path(path_), ": ",
                      error.what(),
                      ". Raise `ulimit -u`, or leave room for its stack under "
                      "`ulimit -d` and `ulimit -v`.");
  }
}

SHARDLIB_BODY FileLock::~FileLock() {
  {
    std::scoped_lock const lock{mutex_};
    has_ended_ = true;
  }
  ended_.notify_one();
  heart_.join();
  // An empty record lets the next job in soon, should the file stay.
  if (is_held() && ::ftruncate(file_.get(), 0) == 0) ::unlink(path_.c_str());
  ::flock(file_.get(), LOCK_UN);  // closing is not enough if a child shares it
}

SHARDLIB_BODY bool FileLock::is_held() const { return lock_record(path_).starts_with(holder_); }

SHARDLIB_BODY bool FileLock::write_record() const {
  std::string const record = concat(holder_, beats_, '\n');
  rlimit limit{};
  if (::getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < record.size()) {
    errno = EFBIG;  // the write would raise SIGXFSZ
    return false;
  }
  if (::pwrite(file_.get(), record.data(), record.size(), 0) != std::ssize(record)) return false;
  // Closing any descriptor sends the write to an NFS server, and unlike a sync costs a disk
  // nothing.
  Descriptor const flushed{::fcntl(file_.get(), F_DUPFD_CLOEXEC, 0)};
  return true;
}

SHARDLIB_BODY void FileLock::beat() {
  std::unique_lock lock{mutex_};
  while (!ended_.wait_for(lock, lock_beat, [this] { return has_ended_; })) {
    ++beats_;
    if (is_held()) static_cast<void>(write_record());
  }
}

}  // namespace shardlib::detail
