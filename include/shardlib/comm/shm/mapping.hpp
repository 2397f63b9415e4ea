#pragma once

#include <shardlib/core/descriptor.hpp>
#include <shardlib/device/host_memory.hpp>

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cstddef>

namespace shardlib::detail {

/// A file that lives in memory and has no name. The size of /dev/shm does not limit it, and it is
/// gone when its last user is, however that user ends.
inline Descriptor create_memory_file(std::size_t bytes) {
  if (rlimit limit{}; ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur) {
    throw OutOfMemoryError("ranks need ", describe_bytes(bytes),
                           " of shared memory, but the limit on file size allows ",
                           describe_bytes(limit.rlim_cur), ". Raise `ulimit -f`, or use threads.");
  }
  Descriptor file{::memfd_create("shardlib", MFD_CLOEXEC)};
  if (!file || ::ftruncate(file.get(), static_cast<off_t>(bytes)) != 0) {
    throw SystemError("cannot create shared memory: ", errno_text(), ". Use threads instead.");
  }
  return file;
}

/// Zeroed pages that several ranks see.
class Mapping {
 public:
  /// For threads.
  explicit Mapping(std::size_t bytes) : Mapping{bytes, MAP_PRIVATE | MAP_ANONYMOUS, -1} {}

  /// For processes. The file may be closed afterwards.
  Mapping(std::size_t bytes, Descriptor const& file) : Mapping{bytes, MAP_SHARED, file.get()} {}

  Mapping(Mapping const&) = delete;
  Mapping& operator=(Mapping const&) = delete;
  ~Mapping() { ::munmap(data_, bytes_); }

  [[nodiscard]] std::byte* data() const { return static_cast<std::byte*>(data_); }

  /// Gives the pages back for every rank, and keeps the addresses.
  void discard() const noexcept { ::madvise(data_, bytes_, shared_ ? MADV_REMOVE : MADV_DONTNEED); }

 private:
  Mapping(std::size_t bytes, int flags, int file)
      : data_{::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, file, 0)},
        bytes_{bytes},
        shared_{file >= 0} {
    if (data_ == MAP_FAILED) throw mapping_refused(bytes);
    ::madvise(data_, bytes_, MADV_HUGEPAGE);
  }

  void* data_;
  std::size_t bytes_;
  bool shared_;
};

}  // namespace shardlib::detail
