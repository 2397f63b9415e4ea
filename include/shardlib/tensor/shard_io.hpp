#pragma once

#include <shardlib/comm/any_group.hpp>
#include <shardlib/tensor/mover.hpp>

#include <algorithm>
#include <vector>

namespace shardlib::detail {

/// Calls `consume(Range, void const* host)` for runs of a shard that are contiguous in the whole
/// tensor. A shard on a device passes through a buffer of `staging_bytes`.
template <class Consume>
void read_shard(AnyGroup const& group, Shard const& shard, Consume consume,
                std::size_t staging_bytes = default_staging_bytes) {
  std::vector<std::byte> staging;
  group.synchronize();
  auto const longest = std::max<Index>(static_cast<Index>(staging_bytes / size_of(shard.dtype)), 1);
  for_each_run(shard.box, shard.tensor->shape, shard.part, longest, [&](Range run, Index offset) {
    void const* data = advance(shard.data, offset, shard.dtype);
    if (shard.memory == Memory::device) {
      staging.resize(bytes_of(run.size(), shard.dtype));
      group.copy(staging.data(), data, staging.size());
      data = staging.data();
    }
    consume(run, data);
  });
}

}  // namespace shardlib::detail
