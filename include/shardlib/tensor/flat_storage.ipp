#pragma once

#include <shardlib/tensor/flat_storage.hpp>

namespace shardlib::detail {

template <class Place>
auto FlatStorage<Place>::equal(Group<Place> const& group, Index count, DType dtype, Memory memory,
                               std::string_view name, bool is_shared) -> FlatStorage {
  std::size_t const bytes = bytes_of(count, dtype);
  auto const padded = round_up(static_cast<Index>(bytes), block_size);
  bool const is_pinned = memory != Place::memory;
  Allocation run;
  if (is_shared) {
    run = group.template allocate_symmetric<std::byte>(padded).share();
  } else {
    group.host().together(name, [&, size = static_cast<std::size_t>(padded)] {
      // One copy must not span two allocations, so no other may start within a block of the end.
      constexpr std::size_t spacing = block_size * sizeof(float);
      run = is_pinned ? allocate(host_allocator_of<Place>(), size + spacing, nullptr)
                      : allocate(group.allocator(), size, group.stream().native());
    });
  }
  if (is_pinned) {
    Cpu::zero(run.get(), bytes, {});
  } else {
    Place::zero(run.get(), bytes, group.stream());
  }
  group.synchronize(group.stream());
  // The group outlives its memory. Pinned memory is freed at once, and not in a stream's order.
  auto const release = [group, is_pinned, run](void* /*data*/) mutable {
    if (is_pinned) ignoring_errors([&] { group.synchronize(group.stream()); });
    run.reset();
  };
  FlatStorage storage;
  storage.memory_ = {run.get(), release};
  return storage;
}

template <class Place>
auto FlatStorage<Place>::uneven(Group<Place> const& group, Index count, DType dtype, Memory memory,
                                std::string_view name) -> FlatStorage {
  if (memory == Place::memory) {
    group.require_memory(name, bytes_of(count, dtype));
  }
  return equal(group, count, dtype, memory, name);
}

}  // namespace shardlib::detail
