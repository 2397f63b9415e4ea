#pragma once

#include <shardlib/comm/mesh.hpp>
#include <shardlib/fsdp/options.hpp>

namespace shardlib::detail {

/// The ranks that share a unit, as hosts of consecutive ranks. With one level, each is its own
/// host.
struct LevelShape {
  LevelShape(ShardingOptions const& options, int ranks)
      : has_two{options.ranks_per_host != 0}, locals{has_two ? options.ranks_per_host : 1} {
    if (locals < 1 || ranks % locals != 0) {
      throw UsageError("ranks_per_host is ", locals, ", which does not divide the ", ranks,
                       " ranks that share a unit. Use a divisor, or 0 for one level.");
    }
    if (options.host_copy && !has_two)
      throw UsageError("host_copy needs hosts. Set ranks_per_host.");
    hosts = ranks / locals;
  }

  [[nodiscard]] MeshShape mesh() const { return {{{"host", hosts}, {"local", locals}}}; }

  bool has_two;
  int locals;
  int hosts = 0;
};

template <class Place>
struct Levels : LevelShape {
  /// Collective.
  Levels(Group<Place> const& shard, ShardingOptions const& options)
      : LevelShape{options, shard.size()},
        within{has_two ? line_along(shard, mesh(), 1) : shard},
        across{line_along(shard, mesh(), 0)} {}

  /// Copies a run of `bytes` for each rank, between rank order and the order in which the runs of
  /// one local rank of all hosts lie together. A pitch is the distance between runs on that side.
  void transpose(bool to_rank_order, RowCopy runs, StreamRef<Place> stream) const {
    auto const many = static_cast<std::size_t>(locals);
    runs.rows = static_cast<std::size_t>(hosts);
    std::size_t const to_step = runs.to_pitch * (to_rank_order ? 1 : runs.rows);
    std::size_t const from_step = runs.from_pitch * (to_rank_order ? runs.rows : 1);
    (to_rank_order ? runs.to_pitch : runs.from_pitch) *= many;
    for (std::size_t local = 0; local < many; ++local) {
      Place::copy_rows(runs, stream);
      runs.to = static_cast<std::byte*>(runs.to) + to_step;
      runs.from = static_cast<std::byte const*>(runs.from) + from_step;
    }
  }

  /// This rank's host. With one level it is not used, except for memory.
  Group<Place> within;
  /// The ranks that have this one's place on their hosts.
  Group<Place> across;
};

}  // namespace shardlib::detail
