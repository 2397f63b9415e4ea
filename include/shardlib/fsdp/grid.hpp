#pragma once

#include <shardlib/comm/mesh.hpp>
#include <shardlib/fsdp/levels.hpp>
#include <shardlib/fsdp/options.hpp>

#include <algorithm>
#include <span>
#include <vector>

namespace shardlib::detail {

inline bool seats_by_host(ShardingOptions const& options) {
  return options.strategy == Strategy::hybrid_shard && options.shard_ranks == 0;
}

/// Ranks as a (replicate, shard) grid: a row shares one replica, and a column holds one slice.
/// `host_of_rank` matters only if the options seat by host.
inline MeshShape seating_for(ShardingOptions const& options, int ranks,
                             std::span<std::uint64_t const> host_of_rank) {
  auto const rows_of = [&](int shards) {
    return MeshShape{{{"replicate", ranks / shards}, {"shard", shards}}};
  };
  if (seats_by_host(options)) {
    if (auto const hosts = MeshShape::by_host(host_of_rank)) return *hosts;
    auto const count = [&](std::uint64_t host) { return std::ranges::count(host_of_rank, host); };
    auto const other = std::ranges::find_if(
        host_of_rank, [&](std::uint64_t host) { return count(host) != count(host_of_rank[0]); });
    if (other == host_of_rank.end())
      throw UsageError("hybrid_shard needs to know the hosts. Set shard_ranks.");
    throw UsageError("hybrid_shard needs as many ranks on every host, but rank 0's has ",
                     count(host_of_rank[0]), " and rank ", other - host_of_rank.begin(), "'s has ",
                     count(*other), ". Launch evenly, or set shard_ranks.");
  }
  if (options.strategy != Strategy::hybrid_shard) {
    if (options.shard_ranks != 0) {
      throw UsageError("shard_ranks is for hybrid_shard, not ", options.strategy,
                       ". Leave it at 0.");
    }
    return rows_of(options.strategy == Strategy::no_shard ? 1 : ranks);
  }
  if (options.shard_ranks < 0 || ranks % options.shard_ranks != 0) {
    throw UsageError("shard_ranks is ", options.shard_ranks, ", which does not divide the ", ranks,
                     " ranks. Use a divisor, or 0 for the ranks of a host.");
  }
  return rows_of(options.shard_ranks);
}

/// The groups of a seating.
template <class Place>
struct Grid {
  /// Collective.
  Grid(Group<Place> const& all, MeshShape const& seating, ShardingOptions const& options)
      : world{all},
        shard{line_along(all, seating, 1)},
        replicate{line_along(all, seating, 0)},
        levels{shard, options},
        number{all.lineage().number_a_source()} {}

  [[nodiscard]] bool is_hybrid() const { return shard.size() > 1 && replicate.size() > 1; }
  /// The group in which a unit's gradients first meet.
  [[nodiscard]] Group<Place> const& reducing() const {
    return shard.size() > 1 ? shard : replicate;
  }

  Group<Place> world;
  Group<Place> shard;
  Group<Place> replicate;
  /// Of a row.
  Levels<Place> levels;
  /// Of the model, among the sources of `world`.
  Index number;
};

}  // namespace shardlib::detail
