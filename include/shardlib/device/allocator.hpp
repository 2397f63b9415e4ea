#pragma once

#include <cstddef>
#include <memory>

namespace shardlib {

/// A stream with its type erased: a `cudaStream_t`, or null on a CPU.
using NativeStream = void*;

/// Where memory comes from. Give a group your own to make shardlib draw on your pool.
class Allocator {
 public:
  virtual ~Allocator() = default;

  /// Memory aligned to at least 64 bytes, for work queued on `stream` from now on.
  /// @pre bytes > 0
  /// @throws OutOfMemoryError
  virtual void* allocate(std::size_t bytes, NativeStream stream) = 0;

  /// Work that is already queued on `stream` may still use the memory.
  virtual void deallocate(void* data, std::size_t bytes, NativeStream stream) noexcept = 0;
};

namespace detail {

/// Owns memory of any origin: the deleter knows how to give it back.
using Allocation = std::shared_ptr<void>;

Allocation allocate(std::shared_ptr<Allocator> const& allocator, std::size_t bytes,
                    NativeStream stream);

}  // namespace detail
}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/device/allocator.ipp>
#endif
