#pragma once

#include <shardlib/tensor/flat_storage.hpp>

#include <memory>

namespace shardlib::detail {

template <class Place>
auto FlatStorage<Place>::equal(Group<Place> const& group, Index count, DType dtype, Memory memory,
                               std::string_view name, bool is_shared) -> FlatStorage {
  std::size_t const bytes = bytes_of(count, dtype);
  auto const padded = round_up(static_cast<Index>(bytes), block_size);
  auto const owner = std::make_shared<Owner>(group, memory != Place::memory);
  if (is_shared) {
    owner->memory = group.template allocate_symmetric<std::byte>(padded).share();
  } else {
    group.host().together(name, [&] { owner->allocate(static_cast<std::size_t>(padded)); });
  }
  if (owner->is_pinned) {
    Cpu::zero(owner->memory.get(), bytes, {});
  } else {
    Place::zero(owner->memory.get(), bytes, group.stream());
  }
  group.synchronize(group.stream());
  FlatStorage storage;
  storage.memory_ = {owner, owner->memory.get()};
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
