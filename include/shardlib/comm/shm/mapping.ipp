#pragma once

#include <shardlib/comm/shm/mapping.hpp>
#include <shardlib/device/host_memory.hpp>

#include <sys/resource.h>
#include <unistd.h>

namespace shardlib::detail {

SHARDLIB_BODY Descriptor create_memory_file(std::size_t bytes) {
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

SHARDLIB_BODY Mapping::Mapping(std::size_t bytes, int flags, int file)
    : data_{::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, file, 0)},
      bytes_{bytes},
      shared_{file >= 0} {
  if (data_ == MAP_FAILED) throw mapping_refused(bytes);
  ::madvise(data_, bytes_, MADV_HUGEPAGE);
}

}  // namespace shardlib::detail
