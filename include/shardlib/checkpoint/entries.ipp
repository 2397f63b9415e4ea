#pragma once

#include <shardlib/checkpoint/entries.hpp>

#include <vector>

namespace shardlib {
namespace detail {

/// The view of an array in the caller's memory. A per-rank array is a row of a larger tensor.
struct OwnArray {
  std::string name;
  Shard whole;
  bool per_rank;

  [[nodiscard]] Listing list(ViewRequest const& request) const {
    AnyGroup const& group = request.group;
    if (whole.memory == Memory::device && group.memory() != Memory::device)
      throw UsageError(quote(name), " is on a GPU, so it needs a group of GPUs.");
    std::vector<Index> extents{whole.box.sizes.begin(), whole.box.sizes.end()};
    if (per_rank) extents.insert(extents.begin(), group.size());
    Shape const shape{extents};
    Shard shard = whole;
    shard.box = Box::whole(shape);
    shard.primary = per_rank || group.rank() == 0;
    if (per_rank) {
      shard.box.offsets[0] = group.rank();
      shard.box.sizes[0] = 1;
    }
    ListedTensor tensor = listed({name, shape, whole.dtype, pieces_of({&shard, 1})});
    tensor.view = request.view.value_or(ViewChoice{});
    tensor.per_rank = per_rank;
    return {{std::move(tensor)}};
  }
};

struct OwnValue {
  HeldValue held;

  [[nodiscard]] Listing list(ViewRequest const& /*request*/) const { return {{}, {{held}}}; }
};

SHARDLIB_BODY State own_tensor(std::string name, Shard const& whole, bool per_rank) {
  if (per_rank && whole.box.sizes.ndim() == Shape::max_dimensions) {
    throw ShapeError(quote(name), " needs a dimension for the rank. Merge two of its own.");
  }
  return OwnArray{std::move(name), whole, per_rank};
}

}  // namespace detail

SHARDLIB_BODY State value(HeldValue const& held) { return detail::OwnValue{held}; }

}  // namespace shardlib
