#pragma once

#include <shardlib/core/descriptor.hpp>

#include <sys/mman.h>

#include <cstddef>

namespace shardlib::detail {

/// A file that lives in memory and has no name. The size of /dev/shm does not limit it, and it is
/// gone when its last user is, however that user ends.
Descriptor create_memory_file(std::size_t bytes);

/// Zeroed pages that several ranks see.
class Mapping {
 public:
  /// Private memory, which is enough for ranks that are threads.
  explicit Mapping(std::size_t bytes) : Mapping{bytes, MAP_PRIVATE | MAP_ANONYMOUS, -1} {}

  /// Memory that processes share through `file`, which may be closed afterwards.
  Mapping(std::size_t bytes, Descriptor const& file) : Mapping{bytes, MAP_SHARED, file.get()} {}

  Mapping(Mapping const&) = delete;
  Mapping& operator=(Mapping const&) = delete;
  ~Mapping() { ::munmap(data_, bytes_); }

  [[nodiscard]] std::byte* data() const { return static_cast<std::byte*>(data_); }

  /// Gives the pages back for every rank, and keeps the addresses.
  void discard() const noexcept { ::madvise(data_, bytes_, shared_ ? MADV_REMOVE : MADV_DONTNEED); }

 private:
  Mapping(std::size_t bytes, int flags, int file);

  void* data_;
  std::size_t bytes_;
  bool shared_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/shm/mapping.ipp>
#endif
