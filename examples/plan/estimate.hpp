#pragma once

#include <shardlib/embedding/planner.hpp>
#include <shardlib/fsdp/estimate.hpp>

#include <algorithm>
#include <cmath>
#include <string>
#include <tuple>
#include <vector>

#include "llama/model/activations.hpp"
#include "plan/request.hpp"

// Memory comes from the library's own layout, and from train_llama's. Traffic and time come from
// the model in docs/scale.md.

namespace plan {

/// Bytes are the fullest rank's, and traffic is what it sends in a step.
struct Estimate {
  Mesh mesh;
  Choice choice;
  int shard_ranks = 1;
  double weights = 0, gradients = 0, optimizer = 0, buffers = 0, tables = 0, activations = 0;
  /// How much of the state is in the host's memory, and not in the device's.
  double offloaded = 0;
  double within_host = 0, between_hosts = 0;
  /// The mean rank's share of the products, over the busiest rank's.
  double balance = 1;
  double tokens = 0, seconds = 0;
  /// Bytes past the device's memory, or zero.
  double shortfall = 0;

  [[nodiscard]] double state() const { return weights + gradients + optimizer; }
  [[nodiscard]] double memory() const {
    return state() - offloaded + buffers + tables + activations;
  }
  [[nodiscard]] double tokens_per_second() const { return tokens / seconds; }
};

constexpr double real(auto count) { return static_cast<double>(count); }

inline std::vector<Choice> choices_for(Request const& request, Mesh const& mesh) {
  using enum sl::Strategy;
  if (!request.tries_other_choices) return {request.flagged};
  std::vector<Choice> choices;
  auto const add_precisions = [&](sl::ShardingOptions const& options, std::string const& flags) {
    Choice choice = request.flagged;
    choice.sharding.options = options;
    choice.has_two_levels = options.host_copy;
    choice.strategy = sl::detail::concat(options.strategy, options.host_copy ? "+codecs" : "");
    choice.precision = "fp32";
    choice.flags = sl::detail::concat(" --strategy ", options.strategy, flags);
    choices.push_back(choice);
    choice.precision = "mixed";
    choice.sharding.param_dtype = sl::DType::bfloat16;
    choice.flags += " --param-dtype bfloat16";
    choices.push_back(choice);
    choice.precision = "all-bf16";
    choice.state_dtype = choice.sharding.options.master_dtype =
        choice.sharding.options.gradient_dtype = sl::DType::bfloat16;
    choice.flags += " --master-dtype bfloat16 --gradient-dtype bfloat16 --state-dtype bfloat16";
    choices.push_back(choice);
  };
  for (sl::Strategy const strategy : {no_shard, shard_grad_op, full_shard})
    add_precisions({.strategy = strategy}, "");
  int const on_a_host = mesh.data_ranks_per_host();
  if (mesh.cluster.hosts > 1 && on_a_host > 1 && mesh.has_lines_within_hosts()) {
    add_precisions({.strategy = hybrid_shard, .shard_ranks = on_a_host},
                   " --shard-ranks " + std::to_string(on_a_host));
    add_precisions({.gather_codec = sl::BlockCodec::int8,
                    .gradient_codec = sl::BlockCodec::int4,
                    .host_copy = true},
                   " --gather-codec int8 --gradient-codec int4 --host-copy");
  }
  return choices;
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

/// Fills in the memory of the dense model and its activations. It returns the elements of a rank's
/// master slices.
inline double add_memory(Estimate& found, Request const& request) {
  Mesh const& mesh = found.mesh;
  Cluster const& cluster = mesh.cluster;
  sl::ShardingConfig config = found.choice.sharding;
  if (found.choice.has_two_levels) config.options.ranks_per_host = mesh.data_ranks_per_host();
  sl::Model<> const& model = request.shapes.placed(mesh.sequence_parallel);
  if (model.marks().empty()) config.wrap = sl::WrapKind::none;
  sl::ShardingEstimate const sharded =
      sl::estimate_sharding(model, config.units(model),
                            {.ranks = cluster.ranks(),
                             .ranks_per_host = cluster.devices,
                             .param_dtype = config.param_dtype,
                             .reduce_dtype = config.reduce_dtype,
                             .reduces_natively = !cluster.is_cpu,
                             .offloads = config.cpu_offload && !cluster.is_cpu,
                             .shares_memory = cluster.is_cpu,
                             .axes = mesh.shape().axes},
                            config.options);
  sl::MemoryUse const& use = sharded.memory;
  double const slice = real(sharded.trained_elements);
  found.shard_ranks = sharded.shard_ranks;
  found.weights = real(use.masters + use.compute_copies);
  found.gradients = real(use.gradients);
  found.optimizer =
      slice * real(2 * size_of(found.choice.state_dtype) + (request.average_decay ? 4 : 0));
  found.buffers = real(use.gather_buffers + use.gradient_buffers);
  if (use.offloaded > 0) found.offloaded = real(use.offloaded) + found.optimizer;
  if (request.batches && request.shapes.llama) {
    // No place has a larger share of anything than the first.
    lm::PassShape const pass{request.batches->micro_batch, request.batches->positions, 0,
                             mesh.tensor, mesh.sequence_parallel};
    found.activations =
        real(lm::llama::activation_bytes(request.shapes.llama->config, config.param_dtype, pass));
  }
  return slice;
}

/// Bytes that a rank sends for one micro-batch.
struct Traffic {
  double within_host = 0;
  double between_hosts = 0;

  [[nodiscard]] double seconds(Cluster const& cluster) const {
    return (within_host / cluster.host_bandwidth + between_hosts / cluster.network_bandwidth) / 1e9;
  }
};

/// `whole` is the elements of all of a rank's units. NCCL's rings bring each byte to a host once,
/// over all its links.
inline Traffic data_traffic(Mesh const& mesh, sl::ShardingConfig const& config, double whole) {
  sl::ShardingOptions const& options = config.options;
  auto const bytes = [&](sl::BlockCodec codec, sl::DType dtype) {
    if (codec == sl::BlockCodec::none) return whole * real(size_of(dtype));
    return whole * (codec == sl::BlockCodec::int4 ? 4.5 : 8.5) / 8;  // the half bit is the scale
  };
  double const gather = bytes(options.gather_codec, config.param_dtype);
  // `Ordered` sends a gradient in the narrower of the two dtypes, and `Native` in the reduce dtype.
  double const reduced = bytes({}, config.reduce_dtype);
  double const exact =
      mesh.cluster.is_cpu ? std::min(reduced, bytes({}, config.param_dtype)) : reduced;
  double const coded =
      options.gradient_codec == sl::BlockCodec::none ? exact : bytes(options.gradient_codec, {});
  double within = 2 * gather + exact;
  double between = (options.host_copy ? 1 : 2) * gather + coded;
  if (options.strategy == sl::Strategy::shard_grad_op) within = between = gather + exact;
  if (options.strategy == sl::Strategy::no_shard) within = between = exact + 4 * whole;
  if (options.strategy == sl::Strategy::hybrid_shard) between = 2 * 4 * whole;
  int const on_a_host = mesh.data_ranks_per_host();
  int const hosts = std::min(mesh.cluster.hosts, mesh.data());
  return {within * (on_a_host - 1) / on_a_host, between * (hosts - 1) / mesh.data()};
}

/// In each pass, each branch of a block and the vocabulary end in an fp32 sum over the line. Under
/// sequence parallelism its second half travels later, in the parameter dtype.
inline Traffic tensor_traffic(Mesh const& mesh, lm::llama::Config const& model, sl::DType dtype,
                              double tokens) {
  double const element = 4 + (mesh.sequence_parallel ? real(size_of(dtype)) : 4);
  double const sums = 2 * (2.0 * model.layers + 1);
  double const bytes = sums * tokens * model.width * element * (mesh.tensor - 1) / mesh.tensor;
  return mesh.has_lines_within_hosts() ? Traffic{bytes, 0} : Traffic{0, bytes};
}

/// The elements that the busiest place of a tensor line computes with.
inline double busiest_elements(sl::ModelInfo const& model, Mesh const& mesh) {
  double count = 0;
  for (sl::TensorId id{0}; id.index < model.tensors().size(); ++id.index)
    count += real(model.local(id, mesh.shape(), 0).shape.numel());
  return count;
}

/// Fills in the work, the traffic and the time of a step.
inline void add_time(Estimate& found, Request const& request, double slice) {
  Mesh const& mesh = found.mesh;
  Cluster const& cluster = mesh.cluster;
  sl::ShardingConfig const& config = found.choice.sharding;
  double pass_tokens = real(request.tokens) * mesh.tensor;
  double rounds = 1;
  found.tokens = pass_tokens * mesh.data();
  if (auto const& batches = request.batches) {
    pass_tokens = real(batches->micro_batch * batches->positions);
    found.tokens = real(batches->samples_of_step(mesh) * batches->positions);
    rounds = std::ceil(found.tokens / (pass_tokens * mesh.data()));
  }
  sl::Model<> const& model = request.shapes.placed(mesh.sequence_parallel);
  double const products = rounds * pass_tokens * busiest_elements(model, mesh);
  found.balance = found.tokens * real(model.numel()) / cluster.ranks() / products;

  Traffic const data = data_traffic(mesh, config, slice * found.shard_ranks);
  Traffic const line = request.shapes.llama ? tensor_traffic(mesh, request.shapes.llama->config,
                                                             config.param_dtype, pass_tokens)
                                            : Traffic{};
  found.within_host = rounds * (data.within_host + line.within_host);
  found.between_hosts = rounds * (data.between_hosts + line.between_hosts);

  // On a GPU, fp32 products run at about half the speed of bf16 ones.
  bool const is_halved = config.param_dtype == sl::DType::float32 && !cluster.is_cpu;
  double const compute = 6 * products / (1e12 * cluster.teraflops / (is_halved ? 2 : 1));
  // The engine waits for its line's sums, but a GPU gathers and reduces beside it.
  double const engine = compute + rounds * line.seconds(cluster);
  double const sharding = rounds * data.seconds(cluster);
  double const masters = slice * real(size_of(config.options.master_dtype));
  double const update = (found.weights + masters + 2 * found.optimizer + 3 * found.gradients) /
                        cluster.memory_bandwidth / 1e9;
  found.seconds = (cluster.is_cpu ? engine + sharding : std::max(engine, sharding)) + update;
}

/// @throws sl::UsageError if the library would refuse that choice on that mesh.
inline Estimate estimate(Request const& request, Mesh const& mesh, Choice const& choice,
                         sl::Tables const& tables) {
  Estimate found{mesh, choice};
  add_time(found, request, add_memory(found, request));
  double const room = (mesh.cluster.memory - mesh.cluster.set_aside) * gibibyte;
  sl::RankLoad const load = table_load(tables, mesh.cluster, room - found.memory());
  found.tables = real(load.bytes());
  found.seconds += load.cost_ms / 1e3;
  found.shortfall = std::max(found.memory() - room, 0.0);
  return found;
}

/// Those of the choices that work on a mesh. It throws the refusal of the first if none does.
inline std::vector<Estimate> estimates_for(Request const& request, Mesh const& mesh,
                                           sl::Tables const& tables) {
  if (request.shapes.llama) lm::llama::require_degree(request.shapes.llama->config, mesh.tensor);
  std::vector<Estimate> all;
  for (Choice const& choice : choices_for(request, mesh)) {
    try {
      all.push_back(estimate(request, mesh, choice, tables));
    } catch (sl::UsageError const&) {
      if (all.empty()) throw;  // the first has no option that a mesh could refuse by itself
    }
  }
  return all;
}

/// What fits, then what rounds least, then what is fastest. Within 2% of that speed, what has the
/// fewest tensor ranks, then what splits its tokens, and then what is smallest.
inline Estimate best_of(std::vector<Estimate> const& all) {
  Estimate const fastest = std::ranges::min(all, {}, [](Estimate const& e) {
    return std::tuple{e.shortfall, e.choice.is_lossy(), -e.tokens_per_second()};
  });
  return std::ranges::min(all, {}, [&](Estimate const& e) {
    return std::tuple{e.shortfall,
                      e.choice.is_lossy(),
                      1.02 * e.tokens_per_second() < fastest.tokens_per_second(),
                      e.mesh.tensor,
                      !e.mesh.sequence_parallel,
                      e.memory()};
  });
}

}  // namespace plan
