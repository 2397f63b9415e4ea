#pragma once

#include <shardlib/comm/any_group.hpp>
#include <shardlib/tensor/shard.hpp>

#include <algorithm>
#include <vector>

// Moves a shard's values to and from the host, in runs that are contiguous in the whole tensor. A
// shard on a device passes through a staging buffer, so a rank never needs more than that besides.

namespace shardlib::detail {

inline constexpr std::size_t default_staging_bytes = std::size_t{4} << 20;

/// Calls `visit(Range in the tensor, address in the shard, bytes)` for runs of bounded size.
template <class Visit>
void for_each_run(Shard const& shard, std::size_t longest_bytes, Visit visit) {
  auto const longest = std::max<Index>(static_cast<Index>(longest_bytes / size_of(shard.dtype)), 1);
  for_each_run(shard.box, shard.tensor->shape, shard.part, longest, [&](Range run, Index offset) {
    visit(run, advance(shard.data, offset, shard.dtype), bytes_of(run.size(), shard.dtype));
  });
}

/// Calls `produce(Range, void* host)`, which writes those elements in the shard's dtype.
template <class Produce>
void write_shard(AnyGroup const& group, Shard const& shard, Produce produce,
                 std::size_t staging_bytes = default_staging_bytes) {
  std::vector<std::byte> staging;
  group.synchronize();
  for_each_run(shard, staging_bytes, [&](Range run, void* data, std::size_t bytes) {
    if (shard.memory != Memory::device) return produce(run, data);
    staging.resize(bytes);
    produce(run, static_cast<void*>(staging.data()));
    group.copy(data, staging.data(), bytes);
  });
}

/// Calls `consume(Range, void const* host)` with those elements in the shard's dtype.
template <class Consume>
void read_shard(AnyGroup const& group, Shard const& shard, Consume consume,
                std::size_t staging_bytes = default_staging_bytes) {
  std::vector<std::byte> staging;
  group.synchronize();
  for_each_run(shard, staging_bytes, [&](Range run, void const* data, std::size_t bytes) {
    if (shard.memory != Memory::device) return consume(run, data);
    staging.resize(bytes);
    group.copy(staging.data(), data, bytes);
    consume(run, static_cast<void const*>(staging.data()));
  });
}

}  // namespace shardlib::detail
