#pragma once

#include <shardlib/fsdp/buffer_averager.hpp>
#include <shardlib/fsdp/flat_unit.hpp>
#include <shardlib/fsdp/gradient_path.hpp>
#include <shardlib/fsdp/option_table.hpp>
#include <shardlib/fsdp/partial_sums.hpp>
#include <shardlib/fsdp/staged_gather.hpp>

#include <span>
#include <vector>

namespace shardlib::detail {

/// What a sharded model will be. It allocates nothing, and is the same for every placement.
struct SetUp {
  ShardingOptions options;
  Numerics numerics;
  MeshRoles roles;
  /// The data ranks, on the axes "replicate" and "shard".
  MeshShape mesh;
  ShardingPlan plan;

  /// It needs no ranks. `host_of_rank` matters only if the options shard by host.
  static SetUp make(MeshShape const& ranks, int rank, std::span<std::uint64_t const> host_of_rank,
                    ModelInfo const& model, std::vector<UnitSpec> units, Numerics const& numerics,
                    ShardingOptions const& options);

  /// Collective. Every rank has the same set-up, or else every rank throws.
  static SetUp agreed(HostChannel const& world, MeshShape const& ranks, ModelInfo const& model,
                      UnitLister units, Numerics const& numerics, ShardingOptions options);

  /// What `make` needs to know of hosts. It is collective if the options shard by host.
  static std::vector<std::uint64_t> hosts_for(HostChannel const& world,
                                              ShardingOptions const& options);

  /// Whether the slices of a unit form one array, so that nothing needs gathering.
  [[nodiscard]] bool gathers_in_place(bool ranks_share_memory) const;
  [[nodiscard]] SliceFormat format(bool primary = true) const;
  /// What each rank allocates at the start.
  [[nodiscard]] MemoryUse memory(bool in_place) const;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/fsdp/set_up.ipp>
#endif
