#pragma once

#include <shardlib/tensor/spec.hpp>

#include <span>
#include <string>
#include <vector>

// Checks a spec against a shape and a group. No box is sent between ranks. A regular spec is
// compared by its few numbers, and only for others does a rank work out all ranks' boxes.

namespace shardlib::detail {

std::string describe_rule(ChunkSpec const& spec);
inline std::string describe_rule(ReplicatedSpec const& /*spec*/) { return "replicas"; }

std::string describe_rule(MeshSpec const& spec);

template <class Spec>
bool is_primary(Spec const& spec, [[maybe_unused]] int rank) {
  if constexpr (requires { spec.is_primary(rank); }) {
    return spec.is_primary(rank);
  } else {
    return true;
  }
}

/// Lists every shard, rank by rank. The placements name no device.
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
std::string describe_tiling(std::string_view name, Shape const& shape,
                            std::span<ShardMetadata const> shards);

/// Checks a spec, and returns what ranks must agree on.
template <class Spec>
std::string describe_layout(Spec const& spec, std::string_view name, Shape const& shape,
                            int ranks) {
  static_cast<void>(shape.numel());  // refuses an overflow before the spec meets it
  if constexpr (std::same_as<Spec, ChunkSpec> || std::same_as<Spec, ReplicatedSpec> ||
                std::same_as<Spec, MeshSpec>) {
    return describe_rule(spec);
  } else {
    return describe_tiling(name, shape, all_shards(spec, shape, ranks));
  }
}

/// Throws if a placement puts this rank's shard on another device than the one of `here`.
void require_devices(std::span<ShardPlacement const> named, ShardPlacement const& here, int ranks);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/tensor/layout_check.ipp>
#endif
