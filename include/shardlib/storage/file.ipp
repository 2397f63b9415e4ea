#pragma once

#include <shardlib/core/error.hpp>
#include <shardlib/storage/file.hpp>

namespace shardlib::detail {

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

SHARDLIB_BODY void fail_to(std::string_view verb, Path const& path, int code) {
  throw FileError("cannot ", verb, ' ', quote_path(path), ": ", errno_text(code), ". ",
                  remedy_for(code));
}

SHARDLIB_BODY bool is_present(Path const& path) {
  struct stat status{};
  return ::lstat(path.c_str(), &status) == 0;
}

SHARDLIB_BODY std::pair<dev_t, ino_t> File::identity() const {
  struct stat const found = status();
  return {found.st_dev, found.st_ino};
}

SHARDLIB_BODY bool File::try_read(std::uint64_t offset, void* data, std::size_t bytes,
                                  std::size_t call_bytes) const {
  return transfer("read", bytes, call_bytes, [&](std::size_t done, std::size_t length) {
    return ::pread(descriptor_.get(), static_cast<std::byte*>(data) + done, length,
                   static_cast<off_t>(offset + done));
  });
}

SHARDLIB_BODY std::string File::read_text(std::uint64_t offset, std::size_t bytes) const {
  std::string text(bytes, '\0');
  if (try_read(offset, text.data(), bytes)) return text;
  throw FileError(quote_path(path_), " was cut while it was being read. Try again.");
}

SHARDLIB_BODY void File::write(std::uint64_t offset, void const* data, std::size_t bytes,
                               std::size_t call_bytes) const {
  require_within_size_limit(offset + bytes);
  auto const put = [&](std::size_t done, std::size_t length) {
    return ::pwrite(descriptor_.get(), static_cast<std::byte const*>(data) + done, length,
                    static_cast<off_t>(offset + done));
  };
  if (!transfer("write to", bytes, call_bytes, put)) fail_to("write to", path_, ENOSPC);
}

SHARDLIB_BODY File::File(Path path, int flags, std::string_view verb)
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

SHARDLIB_BODY struct stat File::status() const {
  struct stat result{};
  if (::fstat(descriptor_.get(), &result) != 0) fail_to("examine", path_);
  return result;
}

SHARDLIB_BODY void File::require_within_size_limit(std::uint64_t end) const {
  if (end <= size_limit_) return;
  throw FileError(quote_path(path_), " needs ", describe_bytes(end),
                  ", but the file size limit is ", describe_bytes(size_limit_),
                  ". Raise it with `ulimit -f`.");
}

SHARDLIB_BODY void PacedFile::write(std::uint64_t offset, void const* data, std::size_t bytes) {
  constexpr std::size_t batch_bytes = std::size_t{8} << 20;
  file_.write(offset, data, bytes);
  unsynced_ += bytes;
  if (unsynced_ < batch_bytes) return;
  file_.start_sync();
  unsynced_ = 0;
}

SHARDLIB_BODY void write_small_file(Path const& path, std::string_view content) {
  File const file = File::create(path);
  file.write(0, content.data(), content.size());
  file.sync();
}

SHARDLIB_BODY std::vector<Path> make_folders(Path const& folder) {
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

SHARDLIB_BODY void sync_folder(Path const& path) {
  Descriptor const folder{::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)};
  if (!folder) fail_to("open the folder", path);
  if (::fsync(folder.get()) != 0 && errno != EINVAL) fail_to("flush the folder", path);
}

SHARDLIB_BODY std::vector<std::string> list_folder(Path const& path) {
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

SHARDLIB_BODY void revalidate(Path const& path) {
  std::error_code ignored;
  Path folder;
  for (Path const& part : std::filesystem::absolute(path, ignored)) {
    folder /= part;
    std::filesystem::directory_iterator const opened{folder, ignored};
  }
}

}  // namespace shardlib::detail
