#pragma once

#include <shardlib/comm/group.hpp>
#include <shardlib/device/uploads.hpp>

#include <algorithm>
#include <utility>
#include <vector>

// Memory for work whose size follows the data. It grows to the largest request and a little more,
// so steady batches soon allocate nothing.

namespace shardlib::detail {

inline Index with_slack(Index count) { return count + count / 16; }

/// The bytes that some vectors have allocated.
template <class... Vectors>
std::size_t bytes_held(Vectors const&... vectors) {
  return ((vectors.capacity() * sizeof(typename Vectors::value_type)) + ...);
}

/// An array in the placement's memory that only grows. It is freed in the order of the group's
/// stream.
template <class T, class Place>
class Scratch {
 public:
  /// Returns room for `count` elements, of which the first `kept` stay. To grow, the host waits for
  /// `stream`, which must be past all use of the old memory.
  T* reserve(Group<Place> const& group, Index count, StreamRef<Place> stream, Index kept = 0) {
    if (count <= buffer_.size()) return buffer_.data();
    group.synchronize(stream);
    if (kept == 0) buffer_ = {};
    auto grown = local_buffer<T>(group, with_slack(count));
    Place::copy(static_cast<void*>(grown.data()), static_cast<void const*>(buffer_.data()),
                static_cast<std::size_t>(kept) * sizeof(T), group.stream());
    group.synchronize(group.stream());
    buffer_ = std::move(grown);
    return buffer_.data();
  }

  /// Where kernels on `stream` find what the host has written. A CPU reads the host's own. On a GPU
  /// it is a copy here, made in the order of `stream`.
  template <class Host>
  auto upload(Group<Place> const& group, Host& host, StreamRef<Place> stream)
      -> decltype(host.data()) {
    if constexpr (Place::memory == Memory::device) {
      T* const copy = reserve(group, std::ssize(host), stream);
      uploads_.copy(static_cast<void*>(copy), static_cast<void const*>(host.data()),
                    host.size() * sizeof(T), stream);
      return copy;
    } else {
      return host.data();
    }
  }

  [[nodiscard]] T* data() const { return buffer_.data(); }
  [[nodiscard]] std::size_t bytes() const { return buffer_.bytes(); }

 private:
  Buffer<T, Place> buffer_;
  Uploads<Place> uploads_;
};

/// An array that the host works on and kernels read. On a CPU it is one array.
template <class T, class Place>
class Mirror {
 public:
  std::vector<T> host;

  /// Gives kernels on `stream` what the host has written.
  T* upload(Group<Place> const& group, StreamRef<Place> stream) {
    return device_.upload(group, host, stream);
  }

  /// Where work on `stream` may write as many elements as the host's array has.
  T* reserve(Group<Place> const& group, StreamRef<Place> stream) {
    return on_gpu ? device_.reserve(group, std::ssize(host), stream) : host.data();
  }

  /// Gives the host what work on `stream` has written, and waits for that once.
  void download(Group<Place> const& group, StreamRef<Place> stream) {
    if (!on_gpu) return;
    if (pinned_.size() < std::ssize(host))
      pinned_ = {with_slack(std::ssize(host)), {}, host_allocator_of<Place>()};
    Place::copy(pinned_.data(), data(), host.size() * sizeof(T), stream);
    group.synchronize(stream);
    std::copy_n(pinned_.data(), host.size(), host.data());
  }

  [[nodiscard]] T const* data() const { return on_gpu ? device_.data() : host.data(); }

  /// The bytes that it holds in the placement's memory.
  [[nodiscard]] std::size_t bytes() const { return on_gpu ? device_.bytes() : bytes_held(host); }

 private:
  static constexpr bool on_gpu = Place::memory == Memory::device;

  Scratch<T, Place> device_;
  Buffer<T> pinned_;
};

}  // namespace shardlib::detail
