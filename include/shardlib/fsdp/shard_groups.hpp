#pragma once

#include <shardlib/comm/mesh.hpp>
#include <shardlib/fsdp/levels.hpp>
#include <shardlib/fsdp/options.hpp>

#include <algorithm>
#include <span>

namespace shardlib::detail {

/// Whether the ranks that share a replica are those of a host, which must then be found.
inline bool shards_by_host(ShardingOptions const& options) {
  return options.strategy == Strategy::hybrid_shard && options.shard_ranks == 0;
}

/// The mesh that a strategy asks for. The ranks along "shard" share one replica, and those along
/// "replicate" hold the same slice. `host_of_rank` matters only if the options shard by host.
inline MeshShape mesh_for(ShardingOptions const& options, int ranks,
                          std::span<std::uint64_t const> host_of_rank) {
  auto const shared_by = [&](int shard_ranks) {
    return MeshShape{{{"replicate", ranks / shard_ranks}, {"shard", shard_ranks}}};
  };
  if (shards_by_host(options)) {
    if (auto const hosts = MeshShape::by_host(host_of_rank))
      return {shared_by(hosts->size("local")).axes, hosts->ranks};
    auto const count = [&](std::uint64_t host) { return std::ranges::count(host_of_rank, host); };
    auto const other = std::ranges::find_if(
        host_of_rank, [&](std::uint64_t host) { return count(host) != count(host_of_rank[0]); });
    throw UsageError("hybrid_shard needs as many ranks on every host, but rank 0's has ",
                     count(host_of_rank[0]), " and rank ", other - host_of_rank.begin(), "'s has ",
                     count(*other), ". Launch evenly, or set shard_ranks.");
  }
  if (options.strategy != Strategy::hybrid_shard) {
    if (options.shard_ranks != 0) {
      throw UsageError("shard_ranks is for hybrid_shard, not ", options.strategy,
                       ". Leave it at 0.");
    }
    return shared_by(options.strategy == Strategy::no_shard ? 1 : ranks);
  }
  if (options.shard_ranks < 0 || ranks % options.shard_ranks != 0) {
    throw UsageError("shard_ranks is ", options.shard_ranks, ", which does not divide the ", ranks,
                     " ranks. Use a divisor, or 0 for the ranks of a host.");
  }
  return shared_by(options.shard_ranks);
}

/// The groups that a sharded model communicates in: this rank's lines through its mesh.
template <class Place>
struct ShardGroups {
  /// Collective. `mesh` is from `mesh_for`.
  ShardGroups(Group<Place> const& all, MeshShape const& mesh, ShardingOptions const& options)
      : world{all},
        shard{line_along(all, mesh, mesh.index_of("shard"))},
        replicate{line_along(all, mesh, mesh.index_of("replicate"))},
        levels{shard, options},
        model_number{all.lineage().number_a_source()} {}

  [[nodiscard]] bool is_hybrid() const { return shard.size() > 1 && replicate.size() > 1; }
  /// The group in which a unit's gradients first meet.
  [[nodiscard]] Group<Place> const& reducing() const {
    return shard.size() > 1 ? shard : replicate;
  }

  Group<Place> world;
  Group<Place> shard;
  Group<Place> replicate;
  /// The ranks of `shard`, by host.
  Levels<Place> levels;
  /// The model's number among the sources of `world`, which keeps its calls apart from theirs.
  Index model_number;
};

}  // namespace shardlib::detail
