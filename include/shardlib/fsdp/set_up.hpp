#pragma once

#include <shardlib/fsdp/tensor_class.hpp>

#include <span>
#include <vector>

namespace shardlib::detail {

/// What a sharded model will be. It allocates nothing, and is the same for every placement.
struct SetUp {
  ShardingOptions options;
  Numerics numerics;
  MeshRoles roles;
  std::vector<TensorClass> classes;

  /// It needs no ranks. `host_of_rank` matters only if the options shard by host.
  static SetUp make(MeshShape const& ranks, int rank, std::span<std::uint64_t const> host_of_rank,
                    ModelInfo const& model, std::vector<UnitSpec> const& units,
                    Numerics const& numerics, ShardingOptions const& options);

  /// Collective. Every rank has the same set-up, or else every rank throws.
  static SetUp agreed(HostChannel const& world, MeshShape const& ranks, ModelInfo const& model,
                      UnitLister units, Numerics const& numerics, ShardingOptions options);

  /// What `make` needs to know of hosts. It is collective if the options shard by host.
  static std::vector<std::uint64_t> hosts_for(HostChannel const& world,
                                              ShardingOptions const& options);

  /// That of the first class. The units, their buffers and their stages are the same in each.
  [[nodiscard]] ShardingPlan const& plan() const { return classes.front().plan; }
  /// A tensor of that unit, whatever its class and its role.
  [[nodiscard]] FlatLayout::Entry const& entry_of(std::size_t unit, TensorId tensor) const;

  /// What this rank allocates at the start, given whether the ranks that share a class's units can
  /// read each other's memory.
  /// @{
  [[nodiscard]] MemoryUse memory_if(Callback<bool(TensorClass const&)> shares_memory) const;
  [[nodiscard]] MemoryUse memory(bool shares_memory) const {
    return memory_if([=](TensorClass const& /*each*/) { return shares_memory; });
  }
  /// @}
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/fsdp/set_up.ipp>
#endif
