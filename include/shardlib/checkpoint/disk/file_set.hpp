#pragma once

#include <shardlib/checkpoint/disk/checkpoint_folder.hpp>
#include <shardlib/checkpoint/disk/file_header.hpp>
#include <shardlib/storage/file.hpp>

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

namespace shardlib::detail {

[[noreturn]] void refuse_cut_file(File const& file, HeaderEntry const& tensor);

/// Checks a file's size and checksum against the manifest. It reads no tensor's values.
void require_listed(Path const& path, Manifest::FileEntry const& listed);

/// Files of tensors, whose headers are read when first needed. Only so many stay open, because a
/// checkpoint may have thousands. Threads may share one.
class FileSet {
 public:
  using Header = FileHeader;

  /// Returns the file's number.
  std::size_t add(Path path, std::optional<Manifest::FileEntry> listed = {});

  /// Adds a file of a distributed checkpoint, with what the metadata says of it, and returns that.
  /// Each piece is ready to be read after `open_chunk`, and all are after `header`.
  Header const& add_chunks(Path path, Header header);
  /// Finds the values of a piece, if they lie in an archive that has not been opened yet.
  void open_chunk(StoredPiece const& piece) const;

  /// The storage that a piece of a PyTorch file lies in. It is empty for any other piece.
  [[nodiscard]] ZipEntry storage_of(StoredPiece const& piece) const;
  /// Whether any header that has been read is of a PyTorch file.
  [[nodiscard]] bool has_pytorch_file() const { return has_pytorch_file_; }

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
    /// Some of the header's pieces may still be whole archives.
    bool has_closed_chunks = false;
  };

  std::shared_ptr<File const> open_locked(std::size_t number) const;
  void open_chunk_locked(Header& header, StoredPiece& piece) const;

  mutable std::mutex mutex_;
  mutable std::deque<Entry> entries_;
  mutable std::deque<std::size_t> open_;
  mutable std::atomic<bool> has_pytorch_file_ = false;
};

/// Throws unless a piece of those files has the tensor's dtype, and lies inside it.
void require_part_of(FileSet const& files, StoredTensor const& tensor, StoredPiece const& piece);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/disk/file_set.ipp>
#endif
