#pragma once

#include <shardlib/comm/mesh.hpp>
#include <shardlib/fsdp/mesh_roles.hpp>
#include <shardlib/tensor/source_status.hpp>

#include <algorithm>
#include <optional>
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
                     " data ranks. Use a divisor, or 0 for the ranks of a host.");
  }
  return shared_by(options.shard_ranks);
}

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

/// Collective. The ranks of `world` that give the same `color`, in the order of their `key`. If
/// every rank knows that this `is_all` of them in order, no new group is made.
template <class Place>
Group<Place> ranks_with(Group<Place> const& world, int color, int key, bool is_all) {
  return is_all ? world : world.split(color, key).value_or(world);
}

/// The groups of a sharded model that are the same for all of its tensors.
template <class Place>
struct MeshGroups {
  /// Collective.
  MeshGroups(Group<Place> const& all, MeshRoles const& roles)
      : world{all},
        stage{ranks_with(all, roles.pipeline.place, all.rank(), roles.pipeline.size == 1)},
        data{ranks_with(stage, roles.model_place, roles.data_place,
                        roles.model.size() == 1 && std::ranges::is_sorted(roles.data_ranks()))},
        model_number{all.lineage().number_a_source()} {
    if (!roles.pipeline.name.empty() || all.size() == 1) pipeline = line_of_pipeline();
  }

  /// Collective.
  [[nodiscard]] Group<Place> line_of_pipeline() const {
    return ranks_with(world, stage.rank(), world.rank(), stage.size() == 1);
  }

  /// Comes before a collective call of `group`, which another model's might match.
  void imply_model(Group<Place> const& group) const { imply_source(group, world, model_number); }

  Group<Place> world;
  /// The ranks that have this one's place in the pipeline, which make their passes together.
  Group<Place> stage;
  /// The ranks that differ from this one only on the data axes.
  Group<Place> data;
  /// The model's number among the sources of `world`, which keeps its calls apart from theirs.
  Index model_number;
  /// This rank's line along the pipeline. A model with no stages has none until it is asked for.
  std::optional<Group<Place>> pipeline;
};

/// The groups that one class of tensors is gathered and reduced in.
template <class Place>
struct ShardGroups {
  /// Collective. `mesh` seats the ranks that hold the same local tensors.
  ShardGroups(Group<Place> const& all, MeshShape const& mesh, ShardingOptions const& options)
      : holders{all},
        shard{line_along(all, mesh, mesh.index_of("shard"))},
        replicate{line_along(all, mesh, mesh.index_of("replicate"))},
        levels{shard, options} {}

  [[nodiscard]] bool is_hybrid() const { return shard.size() > 1 && replicate.size() > 1; }
  /// The group in which a unit's gradients first meet.
  [[nodiscard]] Group<Place> const& reducing() const {
    return shard.size() > 1 ? shard : replicate;
  }

  /// `shard` and `replicate` are lines through these.
  Group<Place> holders;
  Group<Place> shard;
  Group<Place> replicate;
  /// The ranks of `shard`, by host.
  Levels<Place> levels;
};

}  // namespace shardlib::detail
