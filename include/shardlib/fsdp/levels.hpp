#pragma once

#include <shardlib/comm/mesh.hpp>
#include <shardlib/fsdp/options.hpp>

namespace shardlib::detail {

/// Whether gathers and reductions go between hosts, and within each host, in separate steps.
inline bool has_two_levels(ShardingOptions const& options) { return options.ranks_per_host != 0; }

inline void require_whole_hosts(ShardingOptions const& options, int shard_ranks) {
  if (options.host_copy && !has_two_levels(options))
    throw UsageError("host_copy needs hosts. Set ranks_per_host.");
  int const locals = options.ranks_per_host;
  if (locals == 0 || (locals > 0 && shard_ranks % locals == 0)) return;
  throw UsageError("ranks_per_host is ", locals, ", which does not divide the ", shard_ranks,
                   " ranks that share a unit. Use a divisor, or 0 for one level.");
}

/// The ranks that share a unit, on the axes "host" and "local". With one level, each rank counts as
/// a host. A column is the ranks along "host": one of each host.
inline MeshShape host_mesh(ShardingOptions const& options, int shard_ranks) {
  int const locals = has_two_levels(options) ? options.ranks_per_host : 1;
  return {{{"host", shard_ranks / locals}, {"local", locals}}};
}

/// This rank's two lines through `host_mesh`.
template <class Place>
struct Levels {
  /// Collective.
  Levels(Group<Place> const& shard, ShardingOptions const& options)
      : has_two{has_two_levels(options)},
        mesh{host_mesh(options, shard.size())},
        within{has_two ? line_along(shard, mesh, mesh.index_of("local")) : shard},
        across{line_along(shard, mesh, mesh.index_of("host"))} {}

  [[nodiscard]] int hosts() const { return across.size(); }
  [[nodiscard]] int locals() const { return has_two ? within.size() : 1; }

  /// Copies one run of bytes for each rank, from column order to rank order or back. A pitch is the
  /// distance in bytes between two runs on that side.
  void transpose(bool to_rank_order, RowCopy runs, StreamRef<Place> stream) const {
    auto const columns = static_cast<std::size_t>(locals());
    runs.rows = static_cast<std::size_t>(hosts());
    std::size_t const to_step = runs.to_pitch * (to_rank_order ? 1 : runs.rows);
    std::size_t const from_step = runs.from_pitch * (to_rank_order ? runs.rows : 1);
    (to_rank_order ? runs.to_pitch : runs.from_pitch) *= columns;
    for (std::size_t local = 0; local < columns; ++local) {
      Place::copy_rows(runs, stream);
      runs.to = static_cast<std::byte*>(runs.to) + to_step;
      runs.from = static_cast<std::byte const*>(runs.from) + from_step;
    }
  }

  bool has_two;
  MeshShape mesh;
  /// The ranks of this one's host. With one level they are all ranks, and only allocate together.
  Group<Place> within;
  /// The ranks of this one's column.
  Group<Place> across;
};

}  // namespace shardlib::detail
