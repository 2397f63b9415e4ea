#pragma once

#include <shardlib/fsdp/estimate.hpp>
#include <shardlib/fsdp/set_up.hpp>

namespace shardlib {

SHARDLIB_BODY ShardingEstimate estimate_sharding(ModelInfo const& model,
                                                 std::vector<UnitSpec> units,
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
  auto const set_up = detail::SetUp::make(mesh, 0, hosts, model, std::move(units),
                                          {deployment.param_dtype, deployment.reduce_dtype,
                                           deployment.reduces_natively, deployment.offloads},
                                          options);
  int const shard_ranks = set_up.plan.shard_ranks;
  // The ranks of a replica lie among this many consecutive ones.
  std::vector<int> const data_ranks = set_up.roles.data_ranks();
  int const spread = shard_ranks * (data_ranks.size() > 1 ? data_ranks[1] : 1);
  bool const lies_on_one_host = deployment.ranks <= on_a_host || on_a_host % spread == 0;
  MemoryUse const memory =
      set_up.memory(set_up.gathers_in_place(deployment.shares_memory && lies_on_one_host));
  return {memory, shard_ranks, static_cast<Index>(memory.masters / size_of(options.master_dtype))};
}

}  // namespace shardlib
