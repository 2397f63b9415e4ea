#pragma once

#include <shardlib/fsdp/buffer_averager.hpp>
#include <shardlib/fsdp/option_table.hpp>
#include <shardlib/fsdp/set_up.hpp>
#include <shardlib/fsdp/shard_groups.hpp>
#include <shardlib/tensor/offload_plan.hpp>

#include <optional>
#include <string_view>
#include <utility>

namespace shardlib::detail {

/// Collective. Takes rank 0's seed. Other ranks keep a reader only as a sign that rank 0 has one,
/// and it is never called.
inline void follow_rank_0(HostChannel const& world, std::string_view what,
                          ShardingOptions& options) {
  struct {
    std::uint64_t seed;
    std::uint64_t reads;
  } first{options.seed, options.initial_values ? 1U : 0U};
  world.broadcast(what, Incoming{&first, sizeof(first)}, 0);
  options.seed = first.seed;
  if (world.rank() == 0) return;
  options.initial_values = nullptr;
  if (first.reads != 0) options.initial_values = [](auto&&... /*unused*/) {};
}

SHARDLIB_BODY SHARDLIB_NOINLINE SetUp SetUp::make(MeshShape const& ranks, int rank,
                                                  std::span<std::uint64_t const> host_of_rank,
                                                  ModelInfo const& model,
                                                  std::vector<UnitSpec> const& units,
                                                  Numerics const& numerics,
                                                  ShardingOptions const& options) {
  MeshRoles const roles{ranks, rank, model, options};
  return {options, numerics, roles,
          classes_of(model, units, roles, host_of_rank, numerics, options)};
}

SHARDLIB_BODY SHARDLIB_NOINLINE SetUp SetUp::agreed(HostChannel const& world,
                                                    MeshShape const& ranks, ModelInfo const& model,
                                                    UnitLister units, Numerics const& numerics,
                                                    ShardingOptions options) {
  constexpr std::string_view what = "the set-up of FullySharded";
  world.agree(what, numerics.describe() + describe_options(options));
  if (options.sync_module_states) follow_rank_0(world, what, options);
  std::vector<std::uint64_t> const hosts = hosts_for(world, options);
  std::optional<SetUp> made;
  world.together(
      what, [&] { made = make(ranks, world.rank(), hosts, model, units(), numerics, options); });
  SetUp set_up = std::move(made).value();  // NOLINT(bugprone-unchecked-optional-access)
  std::string facts = set_up.roles.describe();
  for (TensorClass const& each : set_up.classes) facts += each.plan.describe();
  world.agree(what, facts);
  return set_up;
}

SHARDLIB_BODY std::vector<std::uint64_t> SetUp::hosts_for(HostChannel const& world,
                                                          ShardingOptions const& options) {
  return shards_by_host(options) ? hosts_of(world) : std::vector<std::uint64_t>{};
}

SHARDLIB_BODY FlatLayout::Entry const& SetUp::entry_of(std::size_t unit, TensorId tensor) const {
  for (TensorClass const& each : classes) {
    if (FlatLayout::Entry const* const entry = each.plan.units[unit].find(tensor)) return *entry;
  }
  FlatLayout::Entry const* const buffer = plan().buffers.find(tensor);
  return buffer != nullptr ? *buffer : plan().averaged_buffers[tensor];
}

SHARDLIB_BODY MemoryUse SetUp::memory_if(Callback<bool(TensorClass const&)> shares_memory) const {
  Index const averaged = plan().averaged_buffers.size();
  MemoryUse use{.model_buffers = bytes_of(plan().buffers.size() + averaged, options.buffer_dtype) +
                                 averager_bytes(averaged)};
  for (TensorClass const& each : classes) each.count(numerics, shares_memory(each), use);
  use.gradient_buffers += offload_buffers_bytes(use.offloaded);
  return use;
}

}  // namespace shardlib::detail
