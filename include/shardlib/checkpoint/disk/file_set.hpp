#pragma once

#include <shardlib/checkpoint/disk/checkpoint_folder.hpp>
#include <shardlib/checkpoint/format/shard_file.hpp>
#include <shardlib/storage/file.hpp>

#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

namespace shardlib::detail {

[[noreturn]] void refuse_cut_file(File const& file, HeaderEntry const& tensor);

/// Checks a file's size and checksum against the manifest. It reads no tensor's values.
void require_listed(Path const& path, Manifest::FileEntry const& listed);

/// Safetensors files whose headers are read when first needed. Only so many stay open, because a
/// checkpoint may have thousands. Threads may share one.
class FileSet {
 public:
  struct Header {
    std::string checksum;
    Index file_bytes;
    /// The file's pieces, sorted by name.
    std::vector<StoredPiece> pieces;
    /// The metadata, without the keys that describe the file itself.
    Values notes;
  };

  /// Returns the file's number.
  std::size_t add(Path path, std::optional<Manifest::FileEntry> listed = {});

  [[nodiscard]] std::size_t size() const { return entries_.size(); }
  [[nodiscard]] Path const& path(std::size_t number) const { return entries_[number].path; }

  /// Reads a file's header, if that is not done yet. The result lasts as long as the set.
  [[nodiscard]] Header const& header(std::size_t number) const;

  /// A file's piece of a tensor, or null.
  [[nodiscard]] StoredPiece const* find(std::size_t number, std::string_view name) const {
    return find_by_name(header(number).pieces, name);
  }
  [[nodiscard]] std::shared_ptr<File const> open(std::size_t number) const;

 private:
  /// Eight ranks that are threads stay under the usual limit of 1,024 descriptors.
  static constexpr std::size_t max_open = 64;

  struct Entry {
    Path path;
    std::optional<Manifest::FileEntry> listed;
    std::shared_ptr<File const> file{};
    std::optional<std::pair<dev_t, ino_t>> identity{};
    std::optional<Header> header{};
  };

  std::shared_ptr<File const> open_locked(std::size_t number) const;

  mutable std::mutex mutex_;
  mutable std::deque<Entry> entries_;
  mutable std::deque<std::size_t> open_;
};

/// Throws unless a piece of those files has the tensor's dtype, and lies inside it.
void require_part_of(FileSet const& files, StoredTensor const& tensor, StoredPiece const& piece);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/disk/file_set.ipp>
#endif
