#pragma once

#include <shardlib/fsdp/gradient_path.hpp>
#include <shardlib/fsdp/partial_sums.hpp>
#include <shardlib/fsdp/pipeline_places.hpp>
#include <shardlib/fsdp/staged_gather.hpp>
#include <shardlib/fsdp/tensor_class.hpp>

#include <algorithm>
#include <set>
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

inline void require_same_bits(Numerics const& numerics, ShardingOptions const& options) {
  auto const refuse_if = [](bool is_given, char const* what, char const* remedy) {
    if (!is_given) return;
    throw UsageError("the model is cut into grains, for the same bits on any mesh, but ", what,
                     " gives bits that depend on the ranks. ", remedy, ", or do without grains.");
  };
  refuse_if(numerics.is_native, "Native", "Take it out of the MixedPrecision");
  refuse_if(options.strategy == Strategy::hybrid_shard, "hybrid_shard", "Use full_shard");
  refuse_if(has_two_levels(options), "ranks_per_host", "Leave it at 0");
  refuse_if(options.gradient_codec != BlockCodec::none, "a gradient_codec", "Use none");
  refuse_if(options.gradient_dtype != DType::float32, "a narrow gradient_dtype", "Use float32");
}

/// The data ranks, as `mesh_for` arranges them.
inline MeshShape data_mesh(MeshRoles const& roles, std::span<int const> ranks,
                           std::span<std::uint64_t const> host_of_rank, ShardingOptions options) {
  // The experts' axis is carved out of the last of the others, and is no level of its own.
  std::vector<std::string> levels = options.data_axes;
  std::erase(levels, roles.experts.name);
  if (shards_by_host(options) && levels.size() > 1) {
    options.shard_ranks = 1;
    for (std::size_t axis = roles.data.index_of(levels.back()); axis < roles.data.axes.size();
         ++axis)
      options.shard_ranks *= roles.data.axes[axis].size;
  }
  std::vector<std::uint64_t> hosts;
  if (shards_by_host(options)) {
    for (int const rank : ranks) hosts.push_back(host_of_rank[static_cast<std::size_t>(rank)]);
  }
  return mesh_for(options, roles.data.size(), hosts);
}

/// Cuts the places of `seating` into runs, and returns how many holders of one expert a run has if
/// it has any.
inline int holders_in_runs(MeshRoles const& roles, MeshShape const& seating, int run,
                           char const* option) {
  std::set<int> counts;
  for (int first = 0; first < seating.size(); first += run) {
    std::vector<int> holders(static_cast<std::size_t>(roles.experts.size));
    for (int place = first; place < first + run; ++place)
      ++holders[static_cast<std::size_t>(roles.expert_place_of(seating.rank_at(place)))];
    counts.insert(holders.begin(), holders.end());
  }
  counts.erase(0);
  if (counts.size() == 1) return *counts.begin();
  throw UsageError(option, " puts ", run, " data ranks together, which share the ",
                   roles.experts.size, " places along ", quote(roles.experts.name),
                   " unevenly. Use a divisor or a multiple of that.");
}

/// An expert is sharded over those of its holders that share a replica of the other tensors.
inline TensorClass class_of_experts(ModelInfo const& model, std::vector<UnitSpec> const& units,
                                    MeshRoles const& roles, Numerics const& numerics,
                                    TensorClass const& dense) {
  ShardingOptions options = dense.options;
  int const shards = holders_in_runs(roles, dense.mesh, dense.plan.shard_ranks, "hybrid_shard");
  if (has_two_levels(options)) {
    int const locals = holders_in_runs(roles, dense.mesh, options.ranks_per_host, "ranks_per_host");
    options.ranks_per_host = locals > 1 ? locals : 0;
    options.host_copy &= locals > 1;
  }
  if (shards == 1) options.gradient_codec = BlockCodec::none;

  std::vector<int> places;
  for (int place = 0; place < dense.mesh.size(); ++place) {
    if (roles.expert_place_of(place) == roles.experts.place) places.push_back(place);
  }
  MeshShape mesh{{{"replicate", static_cast<int>(places.size()) / shards}, {"shard", shards}}};
  for (int const place : dense.mesh.ranks) {
    auto const found = std::ranges::find(places, place);
    if (found != places.end()) mesh.ranks.push_back(static_cast<int>(found - places.begin()));
  }
  for (int& place : places) place = dense.holders[static_cast<std::size_t>(place)];

  auto [grid, place] = roles.grid(true);
  Cutting cutting{shards, std::move(grid), place};
  cutting.expert_axis = roles.experts.name;
  cutting.is_for_experts = true;
  return {options,
          std::move(places),
          std::move(mesh),
          {model, units, options, cutting, numerics.param, numerics.is_offloaded},
          true,
          model.grains() > 0 ? roles.experts.size : 1};
}

SHARDLIB_BODY SHARDLIB_NOINLINE std::vector<TensorClass> classes_of(
    ModelInfo const& model, std::vector<UnitSpec> const& units, MeshRoles const& roles,
    std::span<std::uint64_t const> host_of_rank, Numerics const& numerics,
    ShardingOptions options) {
  options.initial_values = nullptr;  // it may refer to the caller's objects
  if (model.grains() > 0) require_same_bits(numerics, options);
  std::vector<int> const ranks = roles.data_ranks();
  MeshShape const mesh = data_mesh(roles, ranks, host_of_rank, options);
  require_sound_precision(numerics, options, mesh);
  auto [grid, place] = roles.grid(false);
  Cutting cutting{mesh.size("shard"), std::move(grid), place};
  if (roles.experts.size > 1) cutting.expert_axis = roles.experts.name;
  std::vector<TensorClass> classes;
  classes.push_back({options,
                     ranks,
                     mesh,
                     {model, units, options, cutting, numerics.param, numerics.is_offloaded}});
  if (roles.experts.size > 1)
    classes.push_back(class_of_experts(model, units, roles, numerics, classes.front()));
  return classes;
}

SHARDLIB_BODY bool TensorClass::gathers_in_place(Numerics const& numerics,
                                                 bool ranks_share_memory) const {
  if (stages_gathers(options) || numerics.is_offloaded) return false;
  return plan.shard_ranks == 1 || (ranks_share_memory && !options.copying_gather);
}

SHARDLIB_BODY SliceFormat TensorClass::format(Numerics const& numerics, bool primary) const {
  return {numerics.param,       options.master_dtype,  options.gradient_dtype,
          options.gather_codec, numerics.is_offloaded, primary};
}

SHARDLIB_BODY std::vector<int> TensorClass::stages_apart(std::size_t unit) const {
  std::set<int> later;
  for (FlatLayout::Entry const& entry : plan.units[unit].trained.entries()) {
    std::vector<int> const uses = plan.grains > 0 ? stages_of(entry.layouts) : std::vector<int>{};
    if (uses.size() == 2 && plan.stages.has(uses[0]) && plan.stages.has(uses[1]))
      later.insert(uses[1]);
  }
  return {later.begin(), later.end()};
}

SHARDLIB_BODY void TensorClass::count(Numerics const& numerics, bool ranks_share_memory,
                                      MemoryUse& use) const {
  if (!gathers_in_place(numerics, ranks_share_memory))
    use.gather_buffers += bytes_of(plan.gathers.total_size(), numerics.param);
  use.gather_buffers += staged_gather_bytes(plan, options, numerics.param);
  use.gradient_buffers += bytes_of(sources * plan.gradients.total_size(), numerics.param) +
                          gradient_path_bytes(mesh, plan, numerics, options) +
                          partial_sums_bytes(plan, numerics);
  for (std::size_t unit = 0; unit < plan.units.size(); ++unit) {
    FlatLayout const& trained = plan.units[unit].trained;
    count_slices(plan.units[unit], format(numerics), use);
    use.gradient_buffers += bytes_of(
        std::ssize(stages_apart(unit)) * trained.slice_size() + tied_elements(trained, plan.stages),
        DType::float32);
  }
}

}  // namespace shardlib::detail
