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
  std::vector<Index> starts;
  Index end = 0;
  for (std::size_t i = 0; i < like.size(); ++i) {
    starts.push_back(i > 0 && runs_on(like[i - 1], like[i]) ? end : round_up(end, block_size));
    end = starts.back() + like[i].part.size();
  }
  Index const count = round_up(end, block_size);
  auto const& storage = keep_object(std::make_shared<FlatStorage<Place>>(
      FlatStorage<Place>::uneven(group_, count, dtype, memory, "the state '" + role + '\'')));
  bytes_ += bytes_of(count, dtype);
  std::vector<Shard> mirrored;
  for (Shard shard : like) {
    shard.data = advance(storage.data(), starts[mirrored.size()], dtype);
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
