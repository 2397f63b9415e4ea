#pragma once

#include <shardlib/core/descriptor.hpp>
#include <shardlib/core/text.hpp>

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace shardlib::detail {

using Path = std::filesystem::path;

inline std::string quote_path(Path const& path) { return quote(path.native()); }

/// Throws a FileError that gives the cause of an errno, and its remedy.
[[noreturn]] void fail_to(std::string_view verb, Path const& path, int code = errno);

/// Whether a folder has an entry of this name, even a dangling link.
bool is_present(Path const& path);

/// A regular file, read and written by position, so threads can share it. It is never mapped: a
/// file that is cut while it is open gives an error and not a signal.
class File {
 public:
  /// Linux moves less than 2 GiB in a call.
  static constexpr std::size_t default_call_bytes = std::size_t{1} << 30;

  static File open(Path path) { return {std::move(path), O_RDONLY, "open"}; }
  static File open_to_write(Path path) { return {std::move(path), O_WRONLY, "write to"}; }
  static File create(Path path) { return {std::move(path), O_WRONLY | O_CREAT | O_EXCL, "create"}; }

  [[nodiscard]] Path const& path() const { return path_; }
  [[nodiscard]] std::uint64_t size() const { return static_cast<std::uint64_t>(status().st_size); }

  /// The device and the inode, which differ for a file that has taken this one's name.
  [[nodiscard]] std::pair<dev_t, ino_t> identity() const;

  /// Reads bytes, and returns false if the file ends first.
  [[nodiscard]] bool try_read(std::uint64_t offset, void* data, std::size_t bytes,
                              std::size_t call_bytes = default_call_bytes) const;

  /// @pre The caller has limited `bytes`, since that much memory is allocated.
  [[nodiscard]] std::string read_text(std::uint64_t offset, std::size_t bytes) const;
  void write(std::uint64_t offset, void const* data, std::size_t bytes,
             std::size_t call_bytes = default_call_bytes) const;

  /// Has the disk start on what is written, so that `sync` finds little left. Only a hint.
  void start_sync() const { ::sync_file_range(descriptor_.get(), 0, 0, SYNC_FILE_RANGE_WRITE); }

  void sync() const {
    if (::fsync(descriptor_.get()) != 0) fail_to("flush", path_);
  }

 private:
  File(Path path, int flags, std::string_view verb);
  [[nodiscard]] struct stat status() const;

  /// Throws for a write past `ulimit -f`, at which the kernel would end the process with SIGXFSZ.
  void require_within_size_limit(std::uint64_t end) const;

  /// Repeats `call(done, length)` until all has moved. Returns false if a call moves nothing.
  template <class Call>
  [[nodiscard]] bool transfer(std::string_view verb, std::size_t bytes, std::size_t call_bytes,
                              Call call) const {
    call_bytes = std::clamp<std::size_t>(call_bytes, 1, std::size_t{default_call_bytes});
    for (std::size_t done = 0; done < bytes;) {
      ssize_t const moved = call(done, std::min(bytes - done, call_bytes));
      if (moved == 0) return false;
      if (moved < 0 && errno != EINTR) fail_to(verb, path_);
      if (moved > 0) done += static_cast<std::size_t>(moved);
    }
    return true;
  }

  Path path_;
  Descriptor descriptor_;
  std::uint64_t size_limit_ = RLIM_INFINITY;
};

/// A new file that may be long. It has the disk start on every few MiB, so that the disk works
/// while the rest is copied.
class PacedFile {
 public:
  explicit PacedFile(Path path) : file_{File::create(std::move(path))} {}

  void write(std::uint64_t offset, void const* data, std::size_t bytes);
  void sync() const { file_.sync(); }

 private:
  File file_;
  std::size_t unsynced_ = 0;
};

/// Creates a file, writes it and flushes it. For a name that readers use, see `publish_file`.
void write_small_file(Path const& path, std::string_view content);

/// Makes a folder and its parents, and returns those that were missing, outermost first.
std::vector<Path> make_folders(Path const& folder);

/// Makes the folder's entries durable. EINVAL comes from file systems that have no such step.
void sync_folder(Path const& path);

/// The names in a folder, sorted.
std::vector<std::string> list_folder(Path const& path);

/// Has this host forget what it has cached of the names that lead to `path`. An NFS client trusts a
/// name, or its absence, for up to a minute, unless the folder that holds it is opened.
void revalidate(Path const& path);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/storage/file.ipp>
#endif
