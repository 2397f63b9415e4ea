#pragma once

#include <shardlib/storage/file.hpp>

#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>

// Note [Locks]
// The holder locks a regular file, since NFS passes only those locks to its server. But some mounts
// keep even them on one host, so a lock that is granted proves nothing. The holder therefore also
// writes who it is, and rewrites that twice a second. A record is a dead job's if its process is
// gone from this host, or if it stays the same for five seconds.

namespace shardlib::detail {

/// Keeps other jobs, on any host, from what a path stands for. See Note [Locks].
class FileLock {
 public:
  /// Returns null if another job has the lock.
  static std::unique_ptr<FileLock> try_to_take(Path const& path);

  FileLock(FileLock const&) = delete;
  FileLock& operator=(FileLock const&) = delete;
  /// Lets the lock go, and removes its file.
  ~FileLock();

  /// False if another job has taken this one for dead, or the file has been deleted.
  [[nodiscard]] bool is_held() const;

 private:
  FileLock(Path path, Descriptor file);

  [[nodiscard]] bool write_record() const;
  void beat();

  Path path_;
  Descriptor file_;
  /// The host, the process and a random number. The record adds the count of beats.
  std::string holder_;
  Index beats_ = 0;
  std::mutex mutex_;
  std::condition_variable ended_;
  bool has_ended_ = false;
  std::thread heart_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/storage/file_lock.ipp>
#endif
