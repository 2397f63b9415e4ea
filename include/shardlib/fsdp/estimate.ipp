#pragma once

#include <shardlib/fsdp/estimate.hpp>
#include <shardlib/fsdp/set_up.hpp>
#include <shardlib/fsdp/shard_groups.hpp>

#include <algorithm>

namespace shardlib {
namespace detail {

/// The rank that was asked for, or else one of each place in the pipeline.
inline std::vector<int> ranks_to_estimate(ModelInfo const& model, MeshShape const& mesh,
                                          std::optional<int> asked) {
  if (asked && (*asked < 0 || *asked >= mesh.size()))
    throw UsageError("the deployment has no rank ", *asked, ". Use 0 to ", mesh.size() - 1, '.');
  if (asked || !mesh.has(model.stage_axis())) return {asked.value_or(0)};
  std::vector<int> ranks;
  for (int rank = 0; rank < mesh.size(); ++rank) {
    if (mesh.line_of(rank, mesh.index_of(model.stage_axis())) == 0) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace detail

SHARDLIB_BODY ShardingEstimate estimate_sharding(ModelInfo const& model,
                                                 std::vector<UnitSpec> const& units,
                                                 Deployment const& deployment,
                                                 ShardingOptions const& options) {
  int const on_a_host =
      deployment.ranks_per_host == 0 ? deployment.ranks : deployment.ranks_per_host;
  if (deployment.ranks < 1 || on_a_host < 1) {
    throw UsageError("cannot estimate for ", deployment.ranks, " ranks with ", on_a_host,
                     " on each host. Use 1 or more.");
  }
  for (DType const dtype : {deployment.param_dtype, deployment.reduce_dtype}) {
    if (!is_training_dtype(dtype))
      throw UsageError("cannot train in ", dtype, ". Use float32, bfloat16 or float16.");
  }
  MeshShape const mesh = deployment.axes.empty() ? detail::MeshRoles::only_data(deployment.ranks)
                                                 : MeshShape{deployment.axes};
  mesh.require_ranks(deployment.ranks);
  std::vector<std::uint64_t> hosts;
  for (int rank = 0; detail::shards_by_host(options) && rank < deployment.ranks; ++rank)
    hosts.push_back(static_cast<std::uint64_t>(rank / on_a_host));
  auto const shares_memory = [&](detail::TensorClass const& each) {
    // The ranks of a replica lie among this many consecutive ones.
    std::vector<int> ranks = each.holders;
    std::ranges::sort(ranks);
    int const spread = each.plan.shard_ranks * (ranks.size() > 1 ? ranks[1] - ranks[0] : 1);
    return deployment.shares_memory && (deployment.ranks <= on_a_host || on_a_host % spread == 0);
  };
  ShardingEstimate most{};
  for (int const rank : detail::ranks_to_estimate(model, mesh, deployment.rank)) {
    auto const set_up = detail::SetUp::make(
        mesh, rank, hosts, model, units,
        {deployment.param_dtype, deployment.reduce_dtype,
         deployment.reduces_natively && model.grains() == 0, deployment.offloads},
        options);
    MemoryUse const memory = set_up.memory_if(shares_memory);
    if (memory.total() < most.memory.total()) continue;
    most = {memory, set_up.plan().shard_ranks,
            static_cast<Index>(memory.masters / size_of(options.master_dtype))};
  }
  return most;
}

}  // namespace shardlib
