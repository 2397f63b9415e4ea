#pragma once

#include <shardlib/optim/own_state.hpp>
#include <shardlib/tensor/flat_storage.hpp>

namespace shardlib::detail {

template <class Place>
OwnState<Place>::OwnState(Group<Place> const& group) : group_{group}, last_use_{group.stream()} {
  status_->content = SourceStatus::Content::optimizer_state;
}

template <class Place>
std::vector<Shard> OwnState<Place>::mirror(std::span<Shard const> like, DType dtype, Memory memory,
                                           std::string const& role) {
  Index count = 0;
  for (Shard const& shard : like) count += round_up(shard.part.size(), block_size);
  auto const& storage = keep_object(std::make_shared<FlatStorage<Place>>(
      FlatStorage<Place>::uneven(group_, count, dtype, memory, "the state '" + role + '\'')));
  bytes_ += bytes_of(count, dtype);
  std::vector<Shard> mirrored;
  void* next = storage.data();
  for (Shard shard : like) {
    shard.data = std::exchange(next, advance(next, round_up(shard.part.size(), block_size), dtype));
    shard.dtype = dtype;
    shard.memory = memory;
    mirrored.push_back(shard);
  }
  return mirrored;
}

template <class Place>
void OwnState<Place>::list(std::span<Shard const> mirrored, std::string const& role) {
  TensorInfo const* last = nullptr;
  for (Shard shard : mirrored) {
    if (std::exchange(last, shard.tensor) != shard.tensor) {
      infos_.push_back({shard.tensor->name + '.' + role, shard.tensor->shape});
      status_->ownerships[infos_.back().name] = {shard.tensor};
    }
    shard.tensor = &infos_.back();
    shards_.push_back(shard);
  }
}

}  // namespace shardlib::detail
