#pragma once

#include <shardlib/comm/mesh_shape.hpp>
#include <shardlib/core/box_index.hpp>
#include <shardlib/tensor/spec.hpp>

namespace shardlib {

namespace detail {

SHARDLIB_BODY void cut(Box& box, int dim, Index count, Index index) {
  int const ndim = box.sizes.ndim();
  if (dim < -ndim || dim >= ndim) {
    throw ShapeError("cannot cut dimension ", dim, " of a tensor of ", ndim, " dimensions. ",
                     ndim == 0 ? "Use ReplicatedSpec for a scalar."
                               : concat("Use one from ", -ndim, " to ", ndim - 1, '.'));
  }
  if (dim < 0) dim += ndim;
  Range const own = chunk(box.sizes[dim], ceil_div(box.sizes[dim], count), index);
  box.offsets[dim] += own.begin;
  box.sizes[dim] = own.size();
}

}  // namespace detail

SHARDLIB_BODY std::vector<Box> ChunkSpec::boxes(Shape const& shape, int rank, int ranks) const {
  Index const count = placements.empty() ? ranks : std::ssize(placements);
  std::vector<Box> own;
  auto const add = [&](Index index) {
    bool const is_scalar = shape.ndim() == 0 && dim == 0;
    if (is_scalar && index > 0) return;
    own.push_back(Box::whole(shape));
    if (!is_scalar) detail::cut(own.back(), dim, count, index);
  };
  if (placements.empty()) add(rank);
  for (std::size_t i = 0; i < placements.size(); ++i) {
    if (detail::owner_of(placements[i], ranks) == rank) add(static_cast<Index>(i));
  }
  return own;
}

SHARDLIB_BODY EnumerableSpec::EnumerableSpec(std::vector<ShardMetadata> const& shards) {
  if (shards.empty()) throw ShapeError("an EnumerableSpec has no shard. Give it at least one.");
  for (ShardMetadata const& shard : shards) {
    int const ndim = shards[0].box.offsets.ndim();
    if (shard.box.offsets.ndim() != ndim || shard.box.sizes.ndim() != ndim) {
      throw ShapeError("the shard ", shard.box, " needs ", ndim, " sizes and ", ndim,
                       " offsets, as many as the first shard has offsets.");
    }
    if (!shard.primary) throw UsageError("an EnumerableSpec has no replicas. Use a MeshSpec.");
    boxes_.push_back(shard.box);
    placements.push_back(shard.placement);
    require_no_overflow(shard.box);
  }
  if (auto const both = detail::BoxIndex{boxes_}.find_overlap()) {
    throw ShapeError("the shards ", boxes_[both->first], " on ", placements[both->first], " and ",
                     boxes_[both->second], " on ", placements[both->second],
                     " overlap. Give each element to one shard.");
  }
}

SHARDLIB_BODY std::vector<Box> EnumerableSpec::boxes(Shape const& /*shape*/, int rank,
                                                     int ranks) const {
  if (placements.size() != boxes_.size()) {
    throw UsageError("an EnumerableSpec of ", boxes_.size(), " shards has ", placements.size(),
                     " placements. Give one for each.");
  }
  std::vector<Box> own;
  for (std::size_t i = 0; i < boxes_.size(); ++i) {
    if (detail::owner_of(placements[i], ranks) == rank) own.push_back(boxes_[i]);
  }
  return own;
}

SHARDLIB_BODY void EnumerableSpec::require_no_overflow(Box const& box) {
  Shape largest = box.sizes;
  for (int dim = 0; dim < largest.ndim(); ++dim) largest[dim] = Shape::max_elements;
  if (box.fits_in(largest)) return;
  throw ShapeError("the shard ", box, " must lie between 0 and 2^59 in each dimension.");
}

SHARDLIB_BODY std::vector<Box> MeshSpec::boxes(Shape const& shape, int rank, int ranks) const {
  if (mesh.numel() != ranks || std::ssize(dims) != mesh.ndim()) {
    throw ShapeError("the mesh ", mesh, " with ", dims.size(), " dims does not fit. Give it ",
                     ranks, " places, one for each rank, and a dim for each of its axes.");
  }
  Box box = Box::whole(shape);
  for (int axis = 0; axis < mesh.ndim(); ++axis) {
    if (auto const dim = dim_of(axis)) detail::cut(box, *dim, mesh[axis], coordinate(rank, axis));
  }
  return {box};
}

SHARDLIB_BODY bool MeshSpec::is_primary(int rank) const {
  for (int axis = 0; axis < mesh.ndim(); ++axis) {
    if (!dim_of(axis) && coordinate(rank, axis) != 0) return false;
  }
  return true;
}

SHARDLIB_BODY Index MeshSpec::coordinate(int rank, int axis) const {
  MeshShape grid;
  for (int each = 0; each < mesh.ndim(); ++each)
    grid.axes.push_back({"", static_cast<int>(mesh[each])});
  return grid.coordinate(rank, static_cast<std::size_t>(axis));
}

}  // namespace shardlib
