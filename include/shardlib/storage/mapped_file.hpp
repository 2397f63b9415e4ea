#pragma once

#include <shardlib/storage/file.hpp>

#include <cstddef>
#include <string_view>

namespace shardlib::detail {

/// The bytes of files that may be changed in memory before Linux makes writers wait for the disk.
std::uint64_t room_for_dirty_pages();

/// Zeroed memory that lies in a file, so that the kernel can always take its pages back.
///
/// The file has no name. Nothing is left of it however the process ends, and nobody can cut it. All
/// of its room on the disk is taken at the start, so no write through the mapping finds it full.
///
/// A file that may stay dirty in memory has huge pages, which spare each row a miss in the TLB and
/// most write faults. Any other needs small pages, or each row that changes would cost the disk
/// megabytes.
class MappedFile {
 public:
  /// Makes `folder` if it is missing. Errors call the contents `what`.
  /// @pre bytes > 0
  MappedFile(Path const& folder, std::size_t bytes, std::string_view what);
  MappedFile(MappedFile const&) = delete;
  MappedFile& operator=(MappedFile const&) = delete;
  ~MappedFile();

  [[nodiscard]] void* data() const { return data_; }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

  /// Whether the byte at `offset` can be touched with no wait for the disk.
  [[nodiscard]] bool is_resident(std::size_t offset) const;
  /// Has the disk start to read these bytes, and returns.
  void read_ahead(std::size_t offset, std::size_t bytes) const;

  /// Whether the host has room for that. It counts from the next `expect_scattered_use`.
  void set_may_stay_dirty(bool may) { may_stay_dirty_ = may; }

  /// Sets its pages up for reads and writes of single rows. It is free if they are so already.
  void expect_scattered_use();
  /// Sets them up for a pass over the whole file.
  void expect_a_sweep();

  /// Linux may drop a page that it failed to write, and its old values would then come back.
  /// @throws FileError if the disk has ever failed to take a page. It does not wait for the disk.
  void require_intact();

 private:
  enum class Use : std::uint8_t { sweep, in_memory, on_disk };

  Path folder_;
  Descriptor file_;
  std::byte* data_ = nullptr;
  std::size_t bytes_;
  bool may_stay_dirty_ = false;
  Use use_ = Use::sweep;
  /// Linux reports a failed write only once.
  int write_error_ = 0;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/storage/mapped_file.ipp>
#endif
