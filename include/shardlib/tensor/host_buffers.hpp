#pragma once

#include <shardlib/comm/any_group.hpp>

#include <algorithm>
#include <array>
#include <bit>
#include <memory>
#include <utility>

namespace shardlib::detail {

/// The host memory that bytes pass through on their way to or from a group's. On GPUs it is two
/// pinned buffers, so the host works on one while the copy engine has the other. A CPU needs one.
class HostBuffers {
 public:
  /// A buffer grows to the largest request, and ahead of that up to `usual_bytes`.
  HostBuffers(AnyGroup group, std::size_t usual_bytes)
      : group_{std::move(group)}, usual_bytes_{usual_bytes} {}
  HostBuffers(HostBuffers&&) = default;
  HostBuffers& operator=(HostBuffers&&) = delete;

  /// Pinned memory is freed at once, and the group's stream may still be copying it.
  ~HostBuffers() {
    if (are_pinned() && buffers_.front().memory) ignoring_errors([&] { group_.synchronize(); });
  }

  [[nodiscard]] bool are_pinned() const { return group_.memory() == Memory::device; }
  [[nodiscard]] Memory memory() const { return are_pinned() ? Memory::pinned : Memory::host; }

  /// The buffer whose turn it is, with room for `bytes`.
  /// @pre Only `stream` may still be copying it.
  std::byte* next(std::size_t bytes, NativeStream stream) {
    Room& room = buffers_[are_pinned() ? turns_++ % 2 : 0];
    if (bytes > room.bytes || !room.memory) {
      if (room.memory && are_pinned()) group_.synchronize(stream);
      room = {};
      // Pinning takes long, and unpinning waits for the GPU, so both are kept rare.
      constexpr std::size_t least_pinned_bytes = 1 << 20;
      std::size_t const ahead = std::bit_ceil(std::max(bytes, least_pinned_bytes));
      bytes = std::max({bytes, are_pinned() ? std::min(ahead, usual_bytes_) : 0, std::size_t{1}});
      room = {group_.allocate_on_host(bytes), bytes};
    }
    return static_cast<std::byte*>(room.memory.get());
  }

 private:
  struct Room {
    std::shared_ptr<void> memory;
    std::size_t bytes;
  };

  AnyGroup group_;
  std::size_t usual_bytes_;
  std::array<Room, 2> buffers_{};
  std::size_t turns_ = 0;
};

}  // namespace shardlib::detail
