#pragma once

#include <shardlib/checkpoint/disk/file_header.hpp>
#include <shardlib/core/json_limits.hpp>
#include <shardlib/storage/file.hpp>

#include <zip.h>
#include <zlib.h>

#include <algorithm>
#include <exception>
#include <map>
#include <memory>
#include <new>
#include <string>
#include <utility>

// Where the entries of a zip archive lie. libzip parses it, and their contents are read by range.

namespace shardlib::detail {

/// The most that is read of the directory and of the entries' own headers.
inline constexpr std::uint64_t max_zip_directory_bytes = std::uint64_t{128} << 20;

inline std::uint32_t extend_crc(std::uint32_t crc, void const* data, std::size_t bytes) {
  return static_cast<std::uint32_t>(::crc32_z(crc, static_cast<Bytef const*>(data), bytes));
}

inline std::uint32_t shift_crc(std::uint32_t crc, Index bytes) {
  return static_cast<std::uint32_t>(::crc32_combine(crc, 0, bytes));
}

/// Shows libzip a range of a file. It must outlive the archive, and not move.
class ZipSource {
 public:
  ZipSource(File const& file, Range bytes, std::string_view subject)
      : file_{&file}, bytes_{bytes}, subject_{subject} {}

  /// Null if libzip finds no sound directory.
  [[nodiscard]] zip_t* open() {
    auto const serve = [](void* self, void* data, zip_uint64_t length, zip_source_cmd_t command) {
      return static_cast<ZipSource*>(self)->serve(data, length, command);
    };
    zip_source_t* const source = ::zip_source_function_create(serve, this, nullptr);
    if (source == nullptr) throw std::bad_alloc{};
    zip_t* const archive = ::zip_open_from_source(source, ZIP_RDONLY, nullptr);
    if (archive == nullptr) ::zip_source_free(source);
    return archive;
  }

  /// The bytes of the file that libzip has read last.
  [[nodiscard]] Range last_read() const { return last_read_; }

  /// An exception cannot pass through C, so one from a read waits for this call.
  void rethrow() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  [[nodiscard]] zip_uint64_t size() const { return static_cast<zip_uint64_t>(bytes_.size()); }

  zip_int64_t serve(void* data, zip_uint64_t length, zip_source_cmd_t command) noexcept try {
    switch (command) {
      case ZIP_SOURCE_SUPPORTS:
        return ZIP_SOURCE_SUPPORTS_SEEKABLE;
      case ZIP_SOURCE_READ:
        return read(data, std::min(length, size() - at_));
      case ZIP_SOURCE_TELL:
        return static_cast<zip_int64_t>(at_);
      case ZIP_SOURCE_SEEK: {
        zip_int64_t const to = ::zip_source_seek_compute_offset(at_, size(), data, length, nullptr);
        if (to < 0) return -1;
        at_ = static_cast<zip_uint64_t>(to);
        return 0;
      }
      case ZIP_SOURCE_STAT: {
        auto* const facts = static_cast<zip_stat_t*>(data);
        facts->size = size();
        facts->valid |= ZIP_STAT_SIZE;
        return sizeof(zip_stat_t);
      }
      case ZIP_SOURCE_ERROR: {
        zip_error_t const error{ZIP_ER_READ, 0, nullptr};
        return ::zip_error_to_data(&error, data, length);
      }
      default:
        return 0;  // opening, closing and freeing need nothing
    }
  } catch (...) {
    failure_ = std::current_exception();
    return -1;
  }

  zip_int64_t read(void* out, zip_uint64_t count) {
    read_so_far_ += count;
    if (read_so_far_ > max_zip_directory_bytes) {
      throw FileError(subject_, " has a directory past the limit of ",
                      describe_bytes(max_zip_directory_bytes), ". Save it in several parts.");
    }
    Index const begin = bytes_.begin + static_cast<Index>(at_);
    last_read_ = {begin, begin + static_cast<Index>(count)};
    if (!file_->try_read(static_cast<std::uint64_t>(begin), out, count)) return -1;
    at_ += count;
    return last_read_.size();
  }

  File const* file_;
  Range bytes_;
  std::string_view subject_;
  zip_uint64_t at_ = 0;
  std::uint64_t read_so_far_ = 0;
  Range last_read_{};
  std::exception_ptr failure_;
};

struct ZipDirectory {
  /// The entries that are stored as they are, by name.
  std::map<std::string, ZipEntry, std::less<>> stored;
  /// The name of an entry that is compressed or encrypted, if there is one.
  std::string encoded;
};

/// Lists the archive that fills `bytes` of a file.
/// @throws FileError that starts with `subject`.
inline ZipDirectory read_zip_directory(File const& file, Range bytes, std::string_view subject) {
  ZipSource source{file, bytes, subject};
  auto const require = [&](bool holds, std::string_view fault) {
    source.rethrow();
    if (holds) return;
    throw FileError(subject, " is not a sound zip archive, as torch.save writes: ", fault,
                    ". Download or copy it again.");
  };
  std::unique_ptr<zip_t, void (*)(zip_t*)> const zip{source.open(), ::zip_discard};
  require(zip != nullptr, "its directory is missing or damaged, so it may be cut short");
  auto const count = static_cast<zip_uint64_t>(::zip_get_num_entries(zip.get(), 0));
  if (count > max_entries) {
    throw FileError(subject, " has ", count, " entries, past the limit of ", max_entries,
                    ". Save it in several parts.");
  }

  // libzip does not tell where an entry lies, but it shows that by reading the first byte.
  auto const start_of = [&](zip_uint64_t number) {
    std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> const entry{
        ::zip_fopen_index(zip.get(), number, 0), ::zip_fclose};
    char first = 0;
    require(entry && ::zip_fread(entry.get(), &first, 1) == 1 && source.last_read().size() == 1,
            "the header of an entry is damaged");
    return source.last_read().begin;
  };
  ZipDirectory directory;
  for (zip_uint64_t number = 0; number < count; ++number) {
    zip_stat_t facts{};
    require(::zip_stat_index(zip.get(), number, ZIP_FL_ENC_RAW, &facts) == 0,
            "its directory is damaged");
    if (facts.comp_method != ZIP_CM_STORE || facts.encryption_method != ZIP_EM_NONE) {
      directory.encoded = facts.name;
      continue;
    }
    Index const begin = facts.size == 0 ? bytes.begin : start_of(number);
    require(facts.size == facts.comp_size && std::cmp_less_equal(facts.size, bytes.end - begin),
            "an entry runs past its end");
    ZipEntry const entry{{begin, begin + static_cast<Index>(facts.size)}, facts.crc};
    require(directory.stored.emplace(facts.name, entry).second, "it has an entry twice");
  }
  return directory;
}

}  // namespace shardlib::detail
