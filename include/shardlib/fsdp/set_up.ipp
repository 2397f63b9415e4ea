#pragma once

#include <shardlib/fsdp/set_up.hpp>

#include <optional>
#include <string_view>
#include <utility>

namespace shardlib::detail {

inline void require_sound_precision(Numerics const& numerics, ShardingOptions const& options,
                                    MeshShape const& mesh) {
  require_state_dtype("master_dtype", options.master_dtype);
  require_state_dtype("gradient_dtype", options.gradient_dtype);
  if (options.master_dtype != DType::float32 && options.master_dtype != numerics.param) {
    throw UsageError("master_dtype is ", options.master_dtype, ", but the parameters are ",
                     numerics.param, ". Make them match.");
  }
  if (options.gradient_codec != BlockCodec::none && mesh.size("shard") == 1 && mesh.size() > 1) {
    throw UsageError(
        "gradient_codec encodes what goes to a slice's owner, and here no unit is cut. Use "
        "full_shard.");
  }
  require_whole_hosts(options, mesh.size("shard"));
  if (has_two_levels(options) && numerics.reduce == DType::float16) {
    throw UsageError(
        "a host's sum of gradients could overflow float16. Reduce in bfloat16 or float32.");
  }
}

/// The data ranks that have this rank's local tensors, as `mesh_for` arranges them.
inline MeshShape data_mesh(MeshRoles const& roles, std::span<std::uint64_t const> host_of_rank,
                           ShardingOptions options) {
  if (shards_by_host(options) && roles.data.axes.size() > 1)
    options.shard_ranks = roles.data.axes.back().size;
  std::vector<std::uint64_t> hosts;
  if (shards_by_host(options)) {
    for (int const rank : roles.data_ranks())
      hosts.push_back(host_of_rank[static_cast<std::size_t>(rank)]);
  }
  return mesh_for(options, roles.data.size(), hosts);
}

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
                                                  std::vector<UnitSpec> units,
                                                  Numerics const& numerics,
                                                  ShardingOptions const& options) {
  MeshRoles const roles{ranks, rank, model, options};
  MeshShape const mesh = data_mesh(roles, host_of_rank, options);
  require_sound_precision(numerics, options, mesh);
  return {options, numerics, roles, mesh,
          ShardingPlan{model,
                       std::move(units),
                       options,
                       {mesh.size("shard"), roles.model, roles.model_place},
                       numerics.param,
                       numerics.is_offloaded}};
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
  world.agree(what, set_up.roles.describe() + set_up.plan.describe());
  return set_up;
}

SHARDLIB_BODY std::vector<std::uint64_t> SetUp::hosts_for(HostChannel const& world,
                                                          ShardingOptions const& options) {
  return shards_by_host(options) ? hosts_of(world) : std::vector<std::uint64_t>{};
}

SHARDLIB_BODY bool SetUp::gathers_in_place(bool ranks_share_memory) const {
  if (stages_gathers(options) || numerics.is_offloaded) return false;
  return plan.shard_ranks == 1 || (ranks_share_memory && !options.copying_gather);
}

SHARDLIB_BODY SliceFormat SetUp::format(bool primary) const {
  return {numerics.param,       options.master_dtype,  options.gradient_dtype,
          options.gather_codec, numerics.is_offloaded, primary};
}

SHARDLIB_BODY MemoryUse SetUp::memory(bool in_place) const {
  MemoryUse use{
      .gather_buffers = (in_place ? 0 : bytes_of(plan.gathers.total_size(), numerics.param)) +
                        staged_gather_bytes(plan, options, numerics.param),
      .gradient_buffers = bytes_of(plan.gradients.total_size(), numerics.param) +
                          gradient_path_bytes(mesh, plan, numerics, options) +
                          partial_sums_bytes(plan, numerics),
      .model_buffers =
          bytes_of(plan.buffers.size() + plan.averaged_buffers.size(), options.buffer_dtype) +
          averager_bytes(plan.averaged_buffers.size())};
  for (UnitLayout const& unit : plan.units) count_slices(unit, format(), use);
  return use;
}

}  // namespace shardlib::detail
