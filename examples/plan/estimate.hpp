#pragma once

#include <shardlib/embedding/planner.hpp>
#include <shardlib/fsdp/estimate.hpp>

#include <algorithm>
#include <string>
#include <vector>

#include "plan/shapes.hpp"

// Memory comes from the library's own layout. Traffic and time come from the model in
// docs/scale.md.

namespace plan {

inline constexpr double gibibyte = 1 << 30;

/// The hardware to plan for. Sizes are in GiB, bandwidths are in GB/s, and all are for one device.
struct Cluster {
  int hosts = 1;
  int devices = 8;
  double memory = 80;
  double activations = 12;
  double memory_bandwidth = 2500;
  double host_bandwidth = 300;
  double network_bandwidth = 45;
  double teraflops = 400;
  Index tokens = 8192;
  bool is_cpu = false;

  [[nodiscard]] int ranks() const { return hosts * devices; }
};

/// One strategy and precision to estimate.
struct Choice {
  std::string strategy;
  std::string precision;
  sl::DType param_dtype;
  sl::DType state_dtype;
  sl::ShardingOptions options;

  [[nodiscard]] bool is_lossy() const {
    return state_dtype != sl::DType::float32 || options.gather_codec != sl::BlockCodec::none;
  }
};

/// Bytes are one rank's, and traffic is what it sends in a step of one micro-batch.
struct Estimate {
  Choice choice;
  double weights, gradients, optimizer, buffers, tables;
  double within_host, between_hosts, seconds;
  /// Bytes past the device's memory, or zero.
  double shortfall;

  [[nodiscard]] double memory() const { return weights + gradients + optimizer + buffers + tables; }
};

inline std::vector<Choice> choices_for(Cluster const& cluster) {
  using enum sl::Strategy;
  using enum sl::DType;
  std::vector<std::pair<std::string, sl::ShardingOptions>> strategies{
      {"no_shard", {.strategy = no_shard}},
      {"shard_grad_op", {.strategy = shard_grad_op}},
      {"full_shard", {}}};
  if (cluster.hosts > 1 && cluster.devices > 1) {
    strategies.push_back(
        {"hybrid_shard", {.strategy = hybrid_shard, .shard_ranks = cluster.devices}});
    strategies.push_back({"full_shard+codecs",
                          {.gather_codec = sl::BlockCodec::int8,
                           .gradient_codec = sl::BlockCodec::int4,
                           .ranks_per_host = cluster.devices,
                           .host_copy = true}});
  }
  std::vector<Choice> choices;
  for (auto& [name, options] : strategies) {
    choices.push_back({name, "fp32", float32, float32, options});
    choices.push_back({name, "mixed", bfloat16, float32, options});
    options.master_dtype = options.gradient_dtype = bfloat16;
    choices.push_back({name, "all-bf16", bfloat16, bfloat16, options});
  }
  return choices;
}

/// Fills in an estimate's traffic. `whole` is the elements of all units. NCCL's rings bring each
/// byte to a host once, over all its links.
inline void add_traffic(Estimate& estimate, Cluster const& cluster, double whole) {
  sl::ShardingOptions const& options = estimate.choice.options;
  auto const bytes = [&](sl::BlockCodec codec, sl::DType dtype) {
    if (codec == sl::BlockCodec::none) return whole * static_cast<double>(size_of(dtype));
    return whole * (codec == sl::BlockCodec::int4 ? 4.5 : 8.5) / 8;  // the half bit is the scale
  };
  double const gather = bytes(options.gather_codec, estimate.choice.param_dtype);
  // `Ordered` sends a gradient in its own dtype, and `Native` in the reduce dtype.
  double const exact = bytes({}, cluster.is_cpu ? estimate.choice.param_dtype : sl::DType::float32);
  double const coded =
      options.gradient_codec == sl::BlockCodec::none ? exact : bytes(options.gradient_codec, {});
  double within = 2 * gather + exact;
  double between = (options.host_copy ? 1 : 2) * gather + coded;
  if (options.strategy == sl::Strategy::shard_grad_op) within = between = gather + exact;
  if (options.strategy == sl::Strategy::no_shard) within = between = exact + 4 * whole;
  if (options.strategy == sl::Strategy::hybrid_shard) between = 2 * 4 * whole;
  estimate.within_host = within * (cluster.devices - 1) / cluster.devices;
  estimate.between_hosts = between * (cluster.hosts - 1) / cluster.ranks();
}

/// The fullest rank's load, of the best plan that fits beside the dense model, or else of an even
/// one.
inline sl::RankLoad table_load(sl::Tables const& tables, Cluster const& cluster, double room) {
  if (tables.all().empty()) return {};
  sl::PlannerOptions options{.ranks = cluster.ranks(),
                             .ranks_per_host = cluster.devices,
                             .on_gpu = !cluster.is_cpu,
                             .memory_bytes = static_cast<std::uint64_t>(std::max(room, 1.0)),
                             .reservation = 0};
  options.bandwidths = {cluster.memory_bandwidth, cluster.memory_bandwidth, cluster.host_bandwidth,
                        cluster.network_bandwidth};
  auto const fullest = [&](sl::Tables const& these) {
    return std::ranges::max(sl::plan_tables(these, options).loads, {}, &sl::RankLoad::bytes);
  };
  try {
    return fullest(tables);
  } catch (sl::OutOfMemoryError const&) {
    sl::Tables by_rows;
    for (sl::Table table : tables.all()) {
      table.constraints.shardings = {sl::TableSharding::row_wise};
      by_rows.add(table);
    }
    options.memory_bytes = std::uint64_t{1} << 62;
    return fullest(by_rows);
  }
}

inline Estimate estimate(Shapes const& shapes, sl::Tables const& tables, Cluster const& cluster,
                         Choice const& choice) {
  sl::ShardingEstimate const sharded =
      sl::estimate_sharding(shapes.model, shapes.blocks.units(shapes.model),
                            {.ranks = cluster.ranks(),
                             .ranks_per_host = cluster.devices,
                             .param_dtype = choice.param_dtype,
                             .reduces_natively = !cluster.is_cpu,
                             .shares_memory = cluster.is_cpu},
                            choice.options);
  sl::MemoryUse const& use = sharded.memory;
  auto const real = [](auto count) { return static_cast<double>(count); };
  double const slice = real(sharded.trained_elements);

  Estimate found{choice,
                 real(use.masters + use.compute_copies),
                 real(use.gradients),
                 2 * slice * real(size_of(choice.state_dtype)),
                 real(use.gather_buffers + use.gradient_buffers),
                 0,
                 0,
                 0,
                 0,
                 0};
  double const room = (cluster.memory - cluster.activations) * gibibyte;
  sl::RankLoad const load = table_load(tables, cluster, room - found.memory());
  found.tables = real(load.bytes());
  found.shortfall = std::max(found.memory() - room, 0.0);

  add_traffic(found, cluster, slice * sharded.shard_ranks);
  // On a GPU, fp32 products run at about half the speed of bf16 ones.
  double const rate = 1e12 * cluster.teraflops /
                      (choice.param_dtype == sl::DType::float32 && !cluster.is_cpu ? 2 : 1);
  double const compute = 6 * real(shapes.model.numel()) * real(cluster.tokens) / rate;
  double const within = found.within_host / cluster.host_bandwidth / 1e9;
  double const between = found.between_hosts / cluster.network_bandwidth / 1e9;
  double const update =
      (found.weights + real(use.masters) + 2 * found.optimizer + 3 * found.gradients) /
      cluster.memory_bandwidth / 1e9;
  double const passes =
      cluster.is_cpu ? compute + within + between : std::max(compute, within + between);
  found.seconds = passes + update + load.cost_ms / 1e3;
  return found;
}

}  // namespace plan
