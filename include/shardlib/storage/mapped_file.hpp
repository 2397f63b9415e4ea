#pragma once

#include <shardlib/storage/file.hpp>

#include <cstddef>
#include <string_view>

namespace shardlib::detail {

/// Zeroed memory that lies in a file, so that the kernel can always take its pages back.
///
/// The file has no name. Nothing is left of it however the process ends, and nobody can cut it. All
/// of its room on the disk is taken at the start, so no write through the mapping finds it full.
class MappedFile {
 public:
  /// Makes `folder` if it is missing. Errors call the contents `what`.
  /// @pre bytes > 0
  MappedFile(Path const& folder, std::size_t bytes, std::string_view what);
  MappedFile(MappedFile const&) = delete;
  MappedFile& operator=(MappedFile const&) = delete;
  ~MappedFile();

  [[nodiscard]] void* data() const { return data_; }

  /// Whether the byte at `offset` can be touched with no wait for the disk.
  [[nodiscard]] bool is_resident(std::size_t offset) const;
  /// Has the disk start to read these bytes, and returns.
  void read_ahead(std::size_t offset, std::size_t bytes) const;

  /// From now on a fault reads only its own page. That suits scattered rows that are on the disk.
  void expect_scattered_reads();
  /// From now on a fault reads ahead again, for a pass over the whole file.
  void expect_a_sweep();

 private:
  std::byte* data_ = nullptr;
  std::size_t bytes_;
  bool is_scattered_ = false;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/storage/mapped_file.ipp>
#endif
