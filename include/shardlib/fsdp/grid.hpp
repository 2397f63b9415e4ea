#pragma once

#include <shardlib/comm/group.hpp>
#include <shardlib/comm/host_id.hpp>
#include <shardlib/fsdp/levels.hpp>
#include <shardlib/fsdp/options.hpp>

#include <algorithm>
#include <map>
#include <numeric>
#include <span>
#include <vector>

namespace shardlib::detail {

/// Ranks as a (replicate, shard) grid: a row shares one replica, and a column holds one slice.
struct Seating {
  /// The length of a row.
  int shards;
  /// Row by row. Each row and the first column rise.
  std::vector<int> ranks;

  /// @pre `shards` divides `count`.
  static Seating consecutive(int count, int shards) {
    Seating seating{shards, std::vector<int>(static_cast<std::size_t>(count))};
    std::iota(seating.ranks.begin(), seating.ranks.end(), 0);
    return seating;
  }

  /// A row for each host, however the launcher has dealt the ranks out.
  static Seating by_host(std::span<std::uint64_t const> host_of_rank) {
    std::map<std::uint64_t, std::size_t> row_of;
    std::vector<std::vector<int>> rows;
    for (int rank = 0; std::uint64_t const host : host_of_rank) {
      std::size_t const row = row_of.emplace(host, rows.size()).first->second;
      rows.resize(row_of.size());
      rows[row].push_back(rank++);
    }
    Seating seating{static_cast<int>(rows.front().size()), {}};
    for (std::vector<int> const& row : rows) {
      if (std::ssize(row) != seating.shards) {
        throw UsageError("hybrid_shard needs as many ranks on every host, but rank 0's has ",
                         seating.shards, " and rank ", row.front(), "'s has ", row.size(),
                         ". Launch evenly, or set shard_ranks.");
      }
      seating.ranks.insert(seating.ranks.end(), row.begin(), row.end());
    }
    return seating;
  }

  [[nodiscard]] int replicas() const { return static_cast<int>(ranks.size()) / shards; }
  [[nodiscard]] int seat_of(int rank) const {
    return static_cast<int>(std::ranges::find(ranks, rank) - ranks.begin());
  }
};

inline bool seats_by_host(ShardingOptions const& options) {
  return options.strategy == Strategy::hybrid_shard && options.shard_ranks == 0;
}

/// `host_of_rank` matters only if the options seat by host.
inline Seating seating_for(ShardingOptions const& options, int ranks,
                           std::span<std::uint64_t const> host_of_rank) {
  if (seats_by_host(options)) return Seating::by_host(host_of_rank);
  if (options.strategy != Strategy::hybrid_shard) {
    if (options.shard_ranks != 0) {
      throw UsageError("shard_ranks is for hybrid_shard, not ", options.strategy,
                       ". Leave it at 0.");
    }
    return Seating::consecutive(ranks, options.strategy == Strategy::no_shard ? 1 : ranks);
  }
  if (options.shard_ranks < 0 || ranks % options.shard_ranks != 0) {
    throw UsageError("shard_ranks is ", options.shard_ranks, ", which does not divide the ", ranks,
                     " ranks. Use a divisor, or 0 for the ranks of a host.");
  }
  return Seating::consecutive(ranks, options.shard_ranks);
}

/// The groups of a seating.
template <class Place>
struct Grid {
  /// Collective.
  Grid(Group<Place> const& all, Seating const& seating, ShardingOptions const& options)
      : world{all},
        shard{subgroup(all, seating.shards, seating.seat_of(all.rank()) / seating.shards)},
        replicate{column(all, seating)},
        levels{shard, options},
        number{lineage_of(all).number_a_source()} {}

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

 private:
  /// Keyed by row, because a later column need not rise.
  static Group<Place> column(Group<Place> const& all, Seating const& seating) {
    int const seat = seating.seat_of(all.rank());
    return seating.shards == 1 ? all : all.split(seat % seating.shards, seat).value_or(all);
  }
};

}  // namespace shardlib::detail
