#pragma once

#include <shardlib/embedding/planner.hpp>
#include <shardlib/fsdp/estimate.hpp>

#include <algorithm>
#include <string>
#include <tuple>
#include <vector>

#include "plan/traffic.hpp"

// Memory comes from the library's own layout, and from train_llama's. Traffic and time come from
// the model in docs/scale.md.

namespace plan {

/// Bytes are the fullest rank's, and traffic is the most that a rank sends in a step.
struct Estimate {
  Mesh mesh;
  Choice choice;
  int shard_ranks = 1;
  double weights = 0, gradients = 0, optimizer = 0, buffers = 0, tables = 0, activations = 0;
  /// How much of the state is in the host's memory, and not in the device's.
  double offloaded = 0;
  /// The fullest rank's place in the pipeline.
  int place = 0;
  AxisTraffic traffic{};
  /// As in `Workload`.
  double balance = 1, idle = 0;
  double tokens = 0, seconds = 0;
  /// Bytes past the device's memory, or zero.
  double shortfall = 0;

  [[nodiscard]] double state() const { return weights + gradients + optimizer; }
  [[nodiscard]] double memory() const {
    return state() - offloaded + buffers + tables + activations;
  }
  [[nodiscard]] double tokens_per_second() const { return tokens / seconds; }
};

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
  if (mesh.data_ranks() > on_a_host && on_a_host > 1 && mesh.has_lines_within_hosts()) {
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
                             .reservation = 0,
                             .host_memory_bytes = 0};  // a cluster is sized to hold its tables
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

/// The memory of the dense model and its activations at one place, and the time of its update.
inline Estimate memory_at(Place const& place, Workload const& work, Request const& request,
                          Mesh const& mesh, Choice const& choice) {
  Cluster const& cluster = mesh.cluster;
  sl::ShardingConfig config = choice.sharding;
  if (choice.has_two_levels) config.options.ranks_per_host = mesh.data_ranks_per_host();
  config.options.gives_sums = request.shapes.decoder && request.shapes.decoder->config.experts > 0;
  sl::ShardingEstimate const sharded =
      sl::estimate_sharding(*work.model, work.units,
                            {.ranks = cluster.ranks(),
                             .ranks_per_host = cluster.devices,
                             .param_dtype = config.param_dtype,
                             .reduce_dtype = config.reduce_dtype,
                             .reduces_natively = !cluster.is_cpu,
                             .offloads = config.cpu_offload && !cluster.is_cpu,
                             .shares_memory = cluster.is_cpu,
                             .axes = mesh.shape().axes,
                             .rank = place.index * mesh.ranks_of_place()},
                            config.options);
  sl::MemoryUse const& use = sharded.memory;
  Estimate found{mesh, choice, sharded.shard_ranks};
  found.place = place.index;
  found.weights = real(use.masters + use.compute_copies);
  found.gradients = real(use.gradients);
  found.optimizer = real(sharded.trained_elements) *
                    real(2 * size_of(choice.state_dtype) + (request.average_decay ? 4 : 0));
  found.buffers = real(use.gather_buffers + use.gradient_buffers);
  (request.batches ? found.activations : found.buffers) +=
      place.activations.at(size_of(config.param_dtype));
  if (use.offloaded > 0) found.offloaded = real(use.offloaded) + found.optimizer;
  found.seconds = (found.weights + real(use.masters) + 2 * found.optimizer + 3 * found.gradients) /
                  cluster.memory_bandwidth / 1e9;
  return found;
}

/// Adds the time of the passes, at the place where they take longest, and fills in the traffic.
inline void add_passes(Estimate& found, Workload const& work, Request const& request) {
  Cluster const& cluster = found.mesh.cluster;
  sl::ShardingConfig const& config = found.choice.sharding;
  // On a GPU, fp32 products run at about half the speed of bf16 ones.
  bool const is_halved = config.param_dtype == sl::DType::float32 && !cluster.is_cpu;
  double const speed = 1e12 * cluster.teraflops / (is_halved ? 2 : 1);
  double longest = 0;
  for (int const index : work.distinct) {
    Place const& place = work.places[index];
    AxisTraffic const sent = traffic_of(request.shapes, found.mesh, config, work, place);
    double const engine = 6 * real(work.rounds) * real(work.pass_tokens) * place.products / speed +
                          sent.of_activations().seconds(cluster);
    double const sharding = sent.data.seconds(cluster);
    longest = std::max(longest, cluster.is_cpu ? engine + sharding : std::max(engine, sharding));
    found.traffic.raise_to(sent);
  }
  found.seconds += longest / (1 - work.idle);
  found.tokens = work.tokens;
  found.balance = work.balance;
  found.idle = work.idle;
}

/// @throws sl::UsageError if the library would refuse that choice on that mesh.
inline Estimate estimate(Request const& request, Mesh const& mesh, Workload const& work,
                         Choice const& choice, sl::Tables const& tables) {
  std::vector<Estimate> by_place;
  for (int const index : work.distinct)
    by_place.push_back(memory_at(work.places[index], work, request, mesh, choice));
  Estimate found = std::ranges::max(by_place, {}, &Estimate::memory);
  add_passes(found, work, request);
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
  Workload const work = workload_of(request, mesh);
  std::vector<Estimate> all;
  for (Choice const& choice : choices_for(request, mesh)) {
    try {
      all.push_back(estimate(request, mesh, work, choice, tables));
    } catch (sl::UsageError const&) {
      if (all.empty()) throw;  // the first has no option that a mesh could refuse by itself
    }
  }
  return all;
}

/// Speeds count as equal up to this ratio.
inline constexpr double as_fast = 1.02;

/// What fits, then what rounds least, then what is fastest. Within 2% of that speed, what has the
/// fewest pipeline, tensor and expert ranks, then what splits its tokens, and then what is
/// smallest.
inline Estimate best_of(std::vector<Estimate> const& all) {
  Estimate const fastest = std::ranges::min(all, {}, [](Estimate const& e) {
    return std::tuple{e.shortfall, e.choice.is_lossy(), -e.tokens_per_second()};
  });
  return std::ranges::min(all, {}, [&](Estimate const& e) {
    return std::tuple{e.shortfall,
                      e.choice.is_lossy(),
                      as_fast * e.tokens_per_second() < fastest.tokens_per_second(),
                      e.mesh.pipeline,
                      e.mesh.tensor,
                      e.mesh.expert,
                      !e.mesh.sequence_parallel,
                      e.memory()};
  });
}

/// The best of `estimates_for`. Laying a model out is slow, so it skips the choices that would lose
/// to one that fits, whatever their memory.
inline Estimate best_on(Request const& request, Mesh const& mesh) {
  Workload const work = workload_of(request, mesh);
  std::vector<Estimate> timed;
  for (Choice const& choice : choices_for(request, mesh))
    add_passes(timed.emplace_back(Estimate{mesh, choice}), work, request);
  std::ranges::sort(timed, {},
                    [](Estimate const& e) { return std::pair{e.choice.is_lossy(), e.seconds}; });
  std::vector<Estimate> all;
  for (Estimate const& next : timed) {
    auto const wins = [&](Estimate const& e) {
      return e.shortfall == 0 &&
             (e.choice.is_lossy() != next.choice.is_lossy() || as_fast * e.seconds < next.seconds);
    };
    if (std::ranges::any_of(all, wins)) break;
    try {
      all.push_back(estimate(request, mesh, work, next.choice, request.tables));
    } catch (sl::UsageError const&) {
      if (all.empty() && &next == &timed.back()) throw;
    }
  }
  return best_of(all);
}

}  // namespace plan
