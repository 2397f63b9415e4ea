#pragma once

#include <shardlib/tensor/spec.hpp>

#include <string>
#include <vector>

// Binding a spec to a shape and a group. No box travels, and a rank looks at other ranks' boxes
// only where the spec is not one whose few numbers say it all.

namespace shardlib::detail {

inline std::string describe_rule(ChunkSpec const& spec) {
  return concat("chunks of dimension ", spec.dim, " on [", join(spec.placements), ']');
}
inline std::string describe_rule(ReplicatedSpec const& /*spec*/) { return "replicas"; }
inline std::string describe_rule(LengthsSpec const& spec) { return join(spec.lengths); }
inline std::string describe_rule(MeshSpec const& spec) {
  std::string text = concat("the mesh ", spec.mesh, " with dims");
  for (auto const& dim : spec.dims) text += dim ? concat(' ', *dim) : " replicate";
  return text;
}

template <class Spec>
bool is_primary(Spec const& spec, [[maybe_unused]] int rank) {
  if constexpr (requires { spec.is_primary(rank); }) {
    return spec.is_primary(rank);
  } else {
    return true;
  }
}

/// Rank by rank. The placements have no device.
template <class Spec>
std::vector<ShardMetadata> all_shards(Spec const& spec, Shape const& shape, int ranks) {
  std::vector<ShardMetadata> shards;
  for (int rank = 0; rank < ranks; ++rank) {
    for (Box const& box : spec.boxes(shape, rank, ranks)) {
      shards.push_back({box, rank, is_primary(spec, rank)});
    }
  }
  return shards;
}

/// Checks that the primary shards hold each element once, and returns a line for each shard.
inline std::string describe_tiling(std::string_view name, Shape const& shape,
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

/// Checks a spec, and returns what ranks must agree on.
template <class Spec>
std::string describe_layout(Spec const& spec, std::string_view name, Shape const& shape,
                            int ranks) {
  static_cast<void>(shape.numel());  // refuses an overflow before the spec meets it
  if constexpr (std::same_as<Spec, ChunkSpec> || std::same_as<Spec, ReplicatedSpec> ||
                std::same_as<Spec, MeshSpec> || std::same_as<Spec, LengthsSpec>) {
    return describe_rule(spec);
  } else {
    return describe_tiling(name, shape, all_shards(spec, shape, ranks));
  }
}

/// `here` is this rank and its device.
inline void require_devices(std::span<ShardPlacement const> named, ShardPlacement const& here,
                            int ranks) {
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
