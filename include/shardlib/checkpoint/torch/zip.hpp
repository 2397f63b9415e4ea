#pragma once

#include <shardlib/checkpoint/disk/file_header.hpp>
#include <shardlib/core/json_limits.hpp>
#include <shardlib/storage/file.hpp>

#include <minizip/unzip.h>

#include <algorithm>
#include <array>
#include <exception>
#include <map>
#include <memory>
#include <string>
#include <utility>

// Where the entries of a zip archive lie. minizip parses it, and their contents are read by range.

namespace shardlib::detail {

/// PyTorch's names are a file's stem and a few characters more.
inline constexpr std::size_t max_zip_name_bytes = 511;

inline std::uint32_t extend_crc(std::uint32_t crc, void const* data, std::size_t bytes) {
  return static_cast<std::uint32_t>(::crc32_z(crc, static_cast<Bytef const*>(data), bytes));
}

/// Shows minizip a range of a file as a stream. It must not move while minizip has it.
class ZipStream {
 public:
  ZipStream(File const& file, Range bytes) : file_{&file}, bytes_{bytes} {}

  [[nodiscard]] zlib_filefunc64_def callbacks() {
    auto const no_error = [](void*, void*) { return 0; };
    return {[](void* self, void const*, int) { return self; },
            [](void* self, void*, void* out, uLong count) { return of(self).read(out, count); },
            nullptr,
            [](void* self, void*) { return of(self).at_; },
            [](void* self, void*, ZPOS64_T by, int origin) { return of(self).seek(by, origin); },
            no_error,
            no_error,
            this};
  }

  /// An exception cannot pass through C, so one from a read waits for this call.
  void rethrow() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  struct Window {
    ZPOS64_T begin = 0;
    std::string bytes{};

    [[nodiscard]] bool holds(ZPOS64_T at, std::size_t count) const {
      return at >= begin && at + count <= begin + bytes.size();
    }
  };

  static ZipStream& of(void* self) { return *static_cast<ZipStream*>(self); }
  [[nodiscard]] ZPOS64_T size() const { return static_cast<ZPOS64_T>(bytes_.size()); }

  long seek(ZPOS64_T by, int origin) {
    if (origin == ZLIB_FILEFUNC_SEEK_CUR) by += at_;
    if (origin == ZLIB_FILEFUNC_SEEK_END) by += size();
    if (by > size()) return -1;
    at_ = by;
    return 0;
  }

  uLong read(void* out, uLong count) noexcept try {
    constexpr std::size_t window_bytes = 512;
    count = std::min<ZPOS64_T>(count, size() - at_);
    if (!latest_.holds(at_, count)) std::swap(latest_, other_);
    if (!latest_.holds(at_, count)) {
      auto const length = std::clamp<ZPOS64_T>(window_bytes, count, size() - at_);
      latest_ = {at_, file_->read_text(static_cast<ZPOS64_T>(bytes_.begin) + at_, length)};
    }
    latest_.bytes.copy(static_cast<char*>(out), count, at_ - latest_.begin);
    at_ += count;
    return count;
  } catch (...) {
    failure_ = std::current_exception();
    return 0;
  }

  File const* file_;
  Range bytes_;
  ZPOS64_T at_ = 0;
  // minizip asks for a byte at a time, from the directory and from an entry's own header in turn.
  Window latest_;
  Window other_;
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
  ZipStream stream{file, bytes};
  auto const require = [&](bool holds, std::string_view fault) {
    stream.rethrow();
    if (holds) return;
    throw FileError(subject, " is not a sound zip archive, as torch.save writes: ", fault,
                    ". Download or copy it again.");
  };
  zlib_filefunc64_def callbacks = stream.callbacks();
  auto const close = [](void* open) { ::unzClose(open); };
  std::unique_ptr<void, decltype(close)> const zip{::unzOpen2_64("", &callbacks), close};
  unz_global_info64 all{};
  require(zip && ::unzGetGlobalInfo64(zip.get(), &all) == UNZ_OK,
          "it has no directory at its end, so it may be cut short");
  if (all.number_entry > max_entries) {
    throw FileError(subject, " has ", all.number_entry, " entries, past the limit of ", max_entries,
                    ". Save it in several parts.");
  }

  ZipDirectory directory;
  for (ZPOS64_T i = 0; i < all.number_entry; ++i) {
    unz_file_info64 info{};
    std::array<char, max_zip_name_bytes + 1> letters{};
    require((i == 0 ? ::unzGoToFirstFile : ::unzGoToNextFile)(zip.get()) == UNZ_OK &&
                ::unzGetCurrentFileInfo64(zip.get(), &info, letters.data(), letters.size(), nullptr,
                                          0, nullptr, 0) == UNZ_OK &&
                info.size_filename > 0 && info.size_filename <= max_zip_name_bytes,
            "its directory is damaged");
    std::string name{letters.data(), info.size_filename};
    if (info.compression_method != 0 || (info.flag & 1) != 0) {
      directory.encoded = std::move(name);
      continue;
    }
    require(::unzOpenCurrentFile(zip.get()) == UNZ_OK, "the header of an entry is damaged");
    ZPOS64_T const offset = ::unzGetCurrentFileZStreamPos64(zip.get());
    auto const room = static_cast<ZPOS64_T>(bytes.size());
    require(offset <= room && info.uncompressed_size <= room - offset &&
                info.compressed_size == info.uncompressed_size,
            "an entry runs past its end");
    Index const begin = bytes.begin + static_cast<Index>(offset);
    ZipEntry const entry{{begin, begin + static_cast<Index>(info.uncompressed_size)},
                         static_cast<std::uint32_t>(info.crc)};
    require(directory.stored.emplace(std::move(name), entry).second, "it has an entry twice");
  }
  return directory;
}

}  // namespace shardlib::detail
