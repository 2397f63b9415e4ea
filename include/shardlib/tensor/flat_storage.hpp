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
  /// Collective. Every rank holds `count` elements. `memory` is the placement's, or its host's.
  /// With `is_shared`, collectives move the run without staging it. Errors call the array `name`.
  static FlatStorage equal(Group<Place> const& group, Index count, DType dtype, Memory memory,
                           std::string_view name, bool is_shared = false);

  /// Collective. The same where ranks may differ in `count`, after a check that all have room.
  static FlatStorage uneven(Group<Place> const& group, Index count, DType dtype, Memory memory,
                            std::string_view name);

  [[nodiscard]] void* data() const { return memory_.get(); }

 private:
  Allocation memory_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/tensor/flat_storage.ipp>
#endif
