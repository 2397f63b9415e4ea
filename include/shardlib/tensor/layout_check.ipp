#pragma once

#include <shardlib/core/box_index.hpp>
#include <shardlib/tensor/layout_check.hpp>

namespace shardlib::detail {

SHARDLIB_BODY std::string describe_rule(ChunkSpec const& spec) {
  return concat("chunks of dimension ", spec.dim, " on [", join(spec.placements), ']');
}

SHARDLIB_BODY std::string describe_rule(MeshSpec const& spec) {
  std::string text = concat("the mesh ", spec.mesh, " with dims");
  for (auto const& dim : spec.dims) text += dim ? concat(' ', *dim) : " replicate";
  return text;
}

SHARDLIB_BODY std::string describe_tiling(std::string_view name, Shape const& shape,
                                          std::span<ShardMetadata const> shards) {
  std::string text;
  std::vector<Box> boxes;
  std::vector<ShardPlacement> owners;
  for (ShardMetadata const& shard : shards) {
    if (!shard.box.fits_in(shape)) {
      throw ShapeError("the shard ", shard.box, " on ", shard.placement, " does not lie in ",
                       quote(name), " of shape ", shape, ". Make the spec fit the shape.");
    }
    text += concat(shard.box, " on ", shard.placement, shard.primary ? "\n" : ", a replica\n");
    if (!shard.primary) continue;
    boxes.push_back(shard.box);
    owners.push_back(shard.placement);
  }
  if (auto const both = BoxIndex{boxes}.find_overlap()) {
    throw ShapeError("the shards ", boxes[both->first], " on ", owners[both->first], " and ",
                     boxes[both->second], " on ", owners[both->second], " of ", quote(name),
                     " overlap. Give each element to one shard.");
  }
  Index covered = 0;
  for (Box const& box : boxes) covered += box.numel();
  if (covered == shape.numel()) return text;
  throw ShapeError("the shards of ", quote(name), " hold ", covered, " elements, but ", shape,
                   " has ", shape.numel(), ". Give each element to one shard.");
}

SHARDLIB_BODY void require_devices(std::span<ShardPlacement const> named,
                                   ShardPlacement const& here, int ranks) {
  for (ShardPlacement const& placement : named) {
    if (owner_of(placement, ranks) != here.rank || placement.device == DeviceKind::any) continue;
    if (placement.device == here.device && (!placement.index || placement.index == here.index)) {
      continue;
    }
    throw UsageError("the spec puts a shard on ", quote(to_string(placement)),
                     ", but this tensor's memory there is ", quote(to_string(here)),
                     ". Change the spec, the tensor's placement policy or the current GPU.");
  }
}

}  // namespace shardlib::detail
