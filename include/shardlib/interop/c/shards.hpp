#pragma once

#include <shardlib/interop/c/groups.hpp>
#include <shardlib/tensor/shard.hpp>

#include <span>
#include <vector>

namespace shardlib::detail::c {

/// A shard as C sees it. The result points into `shard` and its tensor.
inline shardlib_shard c_shard(Shard const& shard) {
  Shape const& shape = shard.tensor->shape;
  return {shard.tensor->name.c_str(),
          shape.begin(),
          shard.box.offsets.begin(),
          shard.box.sizes.begin(),
          shard.part.begin,
          shard.part.size(),
          shard.data,
          shape.ndim(),
          static_cast<int>(shard.dtype),
          shard.memory == Memory::device,
          shard.primary,
          {}};
}

inline std::vector<shardlib_shard> c_shards(std::span<Shard const> shards) {
  std::vector<shardlib_shard> all;
  for (Shard const& shard : shards) all.push_back(c_shard(shard));
  return all;
}

/// The C function that begins access to the `source()` of an object, and gives its `listed` shards.
template <class Handle>
int begin_access_to(Handle handle, void* stream, shardlib_shard const** shards, size_t* count) {
  return with(handle, [&](auto& own) {
    required(shards, "shards");
    required(count, "count");
    own.source().begin_access(CallStream{own.source().group(), stream}.get());
    *shards = own.listed.data();
    *count = own.listed.size();
  });
}

}  // namespace shardlib::detail::c
