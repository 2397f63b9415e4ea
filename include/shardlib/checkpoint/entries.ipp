#pragma once

#include <shardlib/checkpoint/entries.hpp>

#include <memory>
#include <tuple>
#include <vector>

namespace shardlib::detail {

SHARDLIB_BODY State own_tensor(std::string name, Shard const& whole, bool per_rank) {
  if (per_rank && whole.box.sizes.ndim() == Shape::max_dimensions) {
    throw ShapeError(quote(name), " needs a dimension for the rank. Merge two of its own.");
  }
  return Access::make<State>(
      StatePart{[=, name = std::move(name)](AnyGroup const& group, ViewKind /*kind*/) {
        if (whole.memory == Memory::device && group.memory() != Memory::device) {
          throw UsageError(quote(name), " is on a GPU, so it needs a group of GPUs.");
        }
        Shard shard = whole;
        std::vector<Index> extents{whole.box.sizes.begin(), whole.box.sizes.end()};
        if (per_rank) extents.insert(extents.begin(), group.size());
        auto const info = std::make_shared<TensorInfo const>(TensorInfo{name, Shape{extents}});
        shard.tensor = info.get();
        shard.box = Box::whole(info->shape);
        shard.primary = per_rank || group.rank() == 0;
        if (per_rank)
          std::tie(shard.box.offsets[0], shard.box.sizes[0]) = std::pair{group.rank(), 1};
        Listing listing{held_tensors({&shard, 1})};
        listing.tensors[0].per_rank = per_rank;
        listing.tensors[0].compares_replicas = !per_rank;
        listing.tensors[0].owner = info;
        return listing;
      }});
}

SHARDLIB_BODY State own_value(HeldValue const& held) {
  return Access::make<State>(StatePart{
      [held](AnyGroup const& /*group*/, ViewKind /*kind*/) { return Listing{{}, {{held}}}; }});
}

}  // namespace shardlib::detail
