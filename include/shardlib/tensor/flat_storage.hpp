#pragma once

#include <shardlib/comm/group.hpp>

#include <string_view>

namespace shardlib::detail {

/// The host memory that a placement's kernels can reach.
template <class Place>
constexpr Memory host_memory_of = Place::memory == Memory::device ? Memory::pinned : Place::memory;

/// This rank's zeroed run of a flat array whose dtype and memory are run-time values. Its users
/// then compile once for each placement, and not for each precision. Copies share the memory.
template <class Place>
class FlatStorage {
 public:
  FlatStorage() = default;

  /// Collective. Every rank holds `count` elements. `memory` is the placement's, or its host's.
  /// With `is_shared`, collectives move the run without staging it. Errors call the array `name`.
  static FlatStorage equal(Group<Place> const& group, Index count, DType dtype, Memory memory,
                           std::string_view name, bool is_shared = false);

  /// Collective. The same where ranks may differ in `count`, after a check that all have room.
  static FlatStorage uneven(Group<Place> const& group, Index count, DType dtype, Memory memory,
                            std::string_view name);

  [[nodiscard]] void* data() const { return memory_.get(); }

 private:
  /// Keeps the group alive for as long as its memory.
  struct Owner {
    Owner(Group<Place> const& of, bool pinned) : group{of}, is_pinned{pinned} {}
    ~Owner() {
      // Pinned memory is freed at once, and not in the order of a stream.
      if (is_pinned) ignoring_errors([&] { group.synchronize(group.stream()); });
    }

    void allocate(std::size_t bytes) {
      memory = is_pinned ? detail::allocate(host_allocator_of<Place>(), bytes, nullptr)
                         : detail::allocate(group.allocator(), bytes, group.stream().native());
    }

    Group<Place> group;
    bool is_pinned;
    Allocation memory;
  };

  Allocation memory_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/tensor/flat_storage.ipp>
#endif
