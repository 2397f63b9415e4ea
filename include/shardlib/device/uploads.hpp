#pragma once

#include <shardlib/device/buffer.hpp>

#include <algorithm>
#include <bit>
#include <cstring>
#include <vector>

namespace shardlib {

/// Takes the host's data to a GPU through pinned memory, so that the host never waits. It keeps a
/// buffer for each copy that the GPU has yet to make. On a CPU it only copies.
template <class Place>
class Uploads {
 public:
  /// Queues a copy to the placement's memory. `from` has been read when this returns.
  void copy(void* to, void const* from, std::size_t bytes, StreamRef<Place> stream) {
    if constexpr (Place::memory == Memory::device) {
      stage_and_copy(to, from, bytes, stream);
    } else {
      Place::copy(to, from, bytes, stream);
    }
  }

 private:
  void stage_and_copy(void* to, void const* from, std::size_t bytes, StreamRef<Place> stream) {
    if (bytes == 0) return;
    auto free = std::ranges::find_if(stages_, [&](Stage const& stage) {
      return stage.pinned.bytes() >= bytes && stage.copied.has_passed();
    });
    if (free == stages_.end()) {
      // Smaller ones stay, because freeing pinned memory waits for the whole GPU.
      auto const size = static_cast<Index>(std::bit_ceil(std::max(bytes, least_bytes)));
      free = stages_.insert(stages_.begin(),
                            Stage{{size, {}, detail::host_allocator_of<Place>()}, {}});
    }
    std::memcpy(free->pinned.data(), from, bytes);
    Place::copy(to, free->pinned.data(), bytes, stream);
    free->copied.record(stream);
  }

  static constexpr std::size_t least_bytes = 4096;

  struct Stage {
    Buffer<std::byte> pinned;
    typename Place::Event copied;
  };

  std::vector<Stage> stages_;
};

}  // namespace shardlib
