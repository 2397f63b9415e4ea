#pragma once

#include <shardlib/device/buffer.hpp>

#include <algorithm>
#include <bit>
#include <cstring>
#include <vector>

namespace shardlib::detail {

/// Takes the host's data to a GPU through pinned memory, so that the host never waits. It keeps a
/// buffer for each copy that the GPU has yet to make.
template <class Place>
class Uploads {
 public:
  /// `from` has been read when this returns.
  void copy(void* to, void const* from, std::size_t bytes, StreamRef<Place> stream) {
    if (bytes == 0) return;
    auto free = std::ranges::find_if(stages_, [&](Stage const& stage) {
      return stage.pinned.bytes() >= bytes && stage.copied.has_passed();
    });
    if (free == stages_.end()) {
      // Smaller ones stay, because freeing pinned memory waits for the whole GPU.
      auto const size = static_cast<Index>(std::bit_ceil(std::max(bytes, least_bytes)));
      free = stages_.insert(stages_.begin(), Stage{{size, {}, host_allocator_of<Place>()}, {}});
    }
    std::memcpy(free->pinned.data(), from, bytes);
    Place::copy(to, free->pinned.data(), bytes, stream);
    free->copied.record(stream);
  }

 private:
  static constexpr std::size_t least_bytes = 4096;

  struct Stage {
    Buffer<std::byte> pinned;
    typename Place::Event copied;
  };

  std::vector<Stage> stages_;
};

}  // namespace shardlib::detail
