#pragma once

#include <shardlib/core/descriptor.hpp>
#include <shardlib/core/error.hpp>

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

inline std::string_view remedy_for(int code) {
  switch (code) {
    case ENOSPC:
    case EDQUOT:
      return "Free some space, or use another disk.";
    case EACCES:
    case EPERM:
    case EROFS:
      return "Check its permissions, or use another folder.";
    case EFBIG:
      return "Raise `ulimit -f`, or use a file system that takes larger files.";
    case EMFILE:
      return "Raise `ulimit -n`.";
    case EIO:
      return "Check the disk.";
    default:
      return "Check the path.";
  }
}

[[noreturn]] inline void fail_to(std::string_view verb, Path const& path, int code = errno) {
  throw FileError("cannot ", verb, ' ', quote_path(path), ": ", errno_text(code), ". ",
                  remedy_for(code));
}

/// True for a dangling link too.
inline bool is_present(Path const& path) {
  struct stat status{};
  return ::lstat(path.c_str(), &status) == 0;
}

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

  /// Differs for a file that has taken this one's name.
  [[nodiscard]] std::pair<dev_t, ino_t> identity() const {
    struct stat const found = status();
    return {found.st_dev, found.st_ino};
  }

  /// False if the file ends first.
  [[nodiscard]] bool try_read(std::uint64_t offset, void* data, std::size_t bytes,
                              std::size_t call_bytes = default_call_bytes) const {
    return transfer("read", bytes, call_bytes, [&](std::size_t done, std::size_t length) {
      return ::pread(descriptor_.get(), static_cast<std::byte*>(data) + done, length,
                     static_cast<off_t>(offset + done));
    });
  }

  /// @pre The caller has bounded `bytes`.
  [[nodiscard]] std::string read_text(std::uint64_t offset, std::size_t bytes) const {
    std::string text(bytes, '\0');
    if (try_read(offset, text.data(), bytes)) return text;
    throw FileError(quote_path(path_), " was cut while it was being read. Try again.");
  }

  void write(std::uint64_t offset, void const* data, std::size_t bytes,
             std::size_t call_bytes = default_call_bytes) const {
    require_within_size_limit(offset + bytes);
    auto const put = [&](std::size_t done, std::size_t length) {
      return ::pwrite(descriptor_.get(), static_cast<std::byte const*>(data) + done, length,
                      static_cast<off_t>(offset + done));
    };
    if (!transfer("write to", bytes, call_bytes, put)) fail_to("write to", path_, ENOSPC);
  }

  void resize(std::uint64_t bytes) const {
    require_within_size_limit(bytes);
    if (::ftruncate(descriptor_.get(), static_cast<off_t>(bytes)) != 0) fail_to("extend", path_);
  }

  /// Has the disk start on what is written, so that `sync` finds little left. Only a hint.
  void start_sync() const { ::sync_file_range(descriptor_.get(), 0, 0, SYNC_FILE_RANGE_WRITE); }

  void sync() const {
    if (::fsync(descriptor_.get()) != 0) fail_to("flush", path_);
  }

 private:
  File(Path path, int flags, std::string_view verb)
      : path_{std::move(path)},
        // Without O_NONBLOCK, opening a pipe would wait for ever.
        descriptor_{::open(path_.c_str(), flags | O_CLOEXEC | O_NONBLOCK, 0666)} {
    if (!descriptor_) fail_to(verb, path_);
    if (!S_ISREG(status().st_mode)) {
      throw FileError(quote_path(path_), " is not a regular file. Check the path.");
    }
    rlimit limit{};
    if (::getrlimit(RLIMIT_FSIZE, &limit) == 0) size_limit_ = limit.rlim_cur;
  }

  [[nodiscard]] struct stat status() const {
    struct stat result{};
    if (::fstat(descriptor_.get(), &result) != 0) fail_to("examine", path_);
    return result;
  }

  /// The kernel would answer with SIGXFSZ, which ends the process.
  void require_within_size_limit(std::uint64_t end) const {
    if (end <= size_limit_) return;
    throw FileError(quote_path(path_), " needs ", describe_bytes(end),
                    ", but the file size limit is ", describe_bytes(size_limit_),
                    ". Raise it with `ulimit -f`.");
  }

  /// Repeats `call(done, length)` until all has moved. False if a call moves nothing.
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

/// A new, durable file.
inline void write_small_file(Path const& path, std::string_view content) {
  File const file = File::create(path);
  file.write(0, content.data(), content.size());
  file.sync();
}

/// Makes a folder and its parents, and returns those that were missing, outermost first.
inline std::vector<Path> make_folders(Path const& folder) {
  std::vector<Path> made;
  Path path;
  for (Path const& part : folder) {
    path /= part;
    if (is_present(path)) continue;
    if (::mkdir(path.c_str(), 0777) == 0) {
      made.push_back(path);
    } else if (int const code = errno; code != EEXIST) {
      for (; !made.empty(); made.pop_back()) ::rmdir(made.back().c_str());
      fail_to("create the folder", path, code);
    }
  }
  return made;
}

inline Descriptor open_folder(Path const& path) {
  Descriptor folder{::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)};
  if (!folder) fail_to("open the folder", path);
  return folder;
}

/// Makes the folder's entries durable. EINVAL comes from file systems that have no such step.
inline void sync_folder(Path const& path) {
  Descriptor const folder = open_folder(path);
  if (::fsync(folder.get()) != 0 && errno != EINVAL) fail_to("flush the folder", path);
}

/// The names in a folder, sorted.
inline std::vector<std::string> list_folder(Path const& path) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry{path, error}, end; !error && entry != end;
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error) fail_to("list the folder", path, error.value());
  std::ranges::sort(names);
  return names;
}

}  // namespace shardlib::detail
