#pragma once

#include <shardlib/core/shape.hpp>
#include <shardlib/device/allocator.hpp>
#include <shardlib/device/cpu.hpp>
#include <shardlib/device/placement.hpp>

#include <cstddef>
#include <memory>
#include <span>
#include <type_traits>
#include <utility>

namespace shardlib {
namespace detail {

/// @throws ShapeError if `count` is negative or its bytes overflow.
template <class T>
std::size_t buffer_bytes(Index count) {
  return static_cast<std::size_t>(Shape{count, Index{sizeof(T)}}.numel());
}

/// The allocator of the host memory that a placement copies to fastest.
template <class Place>
std::shared_ptr<Allocator> host_allocator_of() {
  if constexpr (requires { typename Place::Host; }) {
    return Place::Host::default_allocator();
  } else {
    return Cpu::default_allocator();
  }
}

}  // namespace detail

/// Uninitialised memory, allocated and freed in the order of one stream.
///
/// Move-only. The stream must outlive the buffer. If another stream uses the memory, order that use
/// after the allocation and before the destruction with events.
template <class T, class Place = Cpu>
class Buffer {
  static_assert(detail::check_placement<Place>());
  static_assert(std::is_trivially_copyable_v<T>, "shardlib: a Buffer holds plain data");

 public:
  Buffer() = default;

  /// Not collective. The elements are ready for work queued on `stream` from now on.
  /// @throws OutOfMemoryError with the needed and the free bytes.
  Buffer(Index count, StreamRef<Place> stream,
         std::shared_ptr<Allocator> const& allocator = Place::default_allocator())
      : Buffer{detail::allocate(allocator, detail::buffer_bytes<T>(count), stream.native()),
               count} {}

  /// Takes `count` elements of memory whose deleter gives it back.
  Buffer(std::shared_ptr<void> memory, Index count) : memory_{std::move(memory)}, size_{count} {}

  /// Leaves `other` empty.
  Buffer(Buffer&& other) noexcept { *this = std::move(other); }
  /// Frees what this held, in the order of its own stream, and leaves `other` empty.
  Buffer& operator=(Buffer&& other) noexcept {
    memory_ = std::move(other.memory_);
    size_ = std::exchange(other.size_, 0);
    return *this;
  }

  /// In the placement's memory, or null if nothing was allocated. A move keeps the address.
  [[nodiscard]] T* data() const { return static_cast<T*>(memory_.get()); }
  /// @{
  /// As asked for, in elements and in bytes.
  [[nodiscard]] Index size() const { return size_; }
  [[nodiscard]] std::size_t bytes() const { return static_cast<std::size_t>(size_) * sizeof(T); }
  /// @}
  /// @{
  /// The host may read through them only if the placement's memory is the host's.
  [[nodiscard]] T* begin() const { return data(); }
  [[nodiscard]] T* end() const { return data() + size_; }
  /// @}

  /// A share in the memory, which is freed when the buffer and all shares have gone.
  [[nodiscard]] std::shared_ptr<void> share() const { return memory_; }

 private:
  detail::Allocation memory_;
  Index size_ = 0;
};

}  // namespace shardlib
