#pragma once

#include <algorithm>

#include "plan/workload.hpp"

// The bytes that a rank sends along each axis, by the model in docs/scale.md.

namespace plan {

struct Traffic {
  double within_host = 0;
  double between_hosts = 0;

  [[nodiscard]] double seconds(Cluster const& cluster) const {
    return (within_host / cluster.host_bandwidth + between_hosts / cluster.network_bandwidth) / 1e9;
  }
  Traffic operator+(Traffic const& other) const {
    return {within_host + other.within_host, between_hosts + other.between_hosts};
  }
  Traffic operator*(double times) const { return {within_host * times, between_hosts * times}; }
};

struct AxisTraffic {
  Traffic pipeline, data, expert, tensor;

  /// What an engine waits for. A GPU gathers and reduces beside it.
  [[nodiscard]] Traffic of_activations() const { return pipeline + expert + tensor; }
  [[nodiscard]] Traffic total() const { return data + of_activations(); }

  /// Keeps the larger of the two on each axis.
  void raise_to(AxisTraffic const& other) {
    for (auto const axis :
         {&AxisTraffic::pipeline, &AxisTraffic::data, &AxisTraffic::expert, &AxisTraffic::tensor}) {
      for (auto const link : {&Traffic::within_host, &Traffic::between_hosts})
        this->*axis.*link = std::max(this->*axis.*link, other.*axis.*link);
    }
  }
};

/// Ranks that lie a `stride` apart.
struct Line {
  Line(Cluster const& cluster, int count, int stride)
      : ranks{count},
        on_a_host{std::clamp(cluster.devices / stride, 1, count)},
        hosts{std::min(cluster.hosts, (count + on_a_host - 1) / on_a_host)} {}

  int ranks;
  int on_a_host;
  int hosts;
};

/// For one micro-batch, of which the line shards `whole` elements. They are gathered for this share
/// of the passes. NCCL's rings bring each byte to a host once, over all its links.
inline Traffic sharding_traffic(Line const& line, bool is_cpu, sl::ShardingConfig const& config,
                                double whole, double gathering_share) {
  sl::ShardingOptions const& options = config.options;
  auto const bytes = [&](sl::BlockCodec codec, sl::DType dtype) {
    if (codec == sl::BlockCodec::none) return whole * real(size_of(dtype));
    return whole * (codec == sl::BlockCodec::int4 ? 4.5 : 8.5) / 8;  // the half bit is the scale
  };
  double const gather = gathering_share * bytes(options.gather_codec, config.param_dtype);
  // `Ordered` sends a gradient in the narrower of the two dtypes, and `Native` in the reduce dtype.
  double const reduced = bytes({}, config.reduce_dtype);
  double const exact = is_cpu ? std::min(reduced, bytes({}, config.param_dtype)) : reduced;
  double const coded =
      options.gradient_codec == sl::BlockCodec::none ? exact : bytes(options.gradient_codec, {});
  double within = 2 * gather + exact;
  double between = (options.host_copy ? 1 : 2) * gather + coded;
  if (options.strategy == sl::Strategy::shard_grad_op) within = between = gather + exact;
  if (options.strategy == sl::Strategy::no_shard) within = between = exact + 4 * whole;
  if (options.strategy == sl::Strategy::hybrid_shard) between = 2 * 4 * whole;
  return {within * (line.on_a_host - 1) / line.on_a_host, between * (line.hosts - 1) / line.ranks};
}

/// An expert is sharded over the data axis alone, and the rest over the expert axis too.
inline Traffic data_traffic(Mesh const& mesh, sl::ShardingConfig const& config,
                            Workload const& work, Place const& place) {
  bool const gathers_once = config.options.strategy == sl::Strategy::shard_grad_op;
  auto const over = [&](int ranks, int stride, double whole) {
    return sharding_traffic({mesh.cluster, ranks, stride}, mesh.cluster.is_cpu, config, whole,
                            gathers_once ? 1 / real(work.rounds) : 1);
  };
  return over(mesh.data_ranks(), mesh.tensor, place.dense) +
         over(mesh.data(), mesh.expert * mesh.tensor, place.experts);
}

/// Each branch of a block ends in an fp32 sum over the line in both passes, the embedding in the
/// forward and the head in the backward. Under sequence parallelism a sum's second half travels
/// later, in the parameter dtype. Experts sum each of a token's rows, and keep the whole result.
inline Traffic tensor_traffic(Mesh const& mesh, Place const& place, sl::DType dtype, int top_k,
                              double stream_elements) {
  double const narrow = real(size_of(dtype));
  double const of_sum = 4 + (mesh.sequence_parallel ? narrow : 4);
  double const of_experts = top_k * (4 + narrow) + (mesh.sequence_parallel ? narrow : 0);
  double const sums = real(4 * place.layers - 2 * place.expert_layers + place.ends);
  double const bytes = (sums * of_sum + real(2 * place.expert_layers) * of_experts) *
                       stream_elements * (mesh.tensor - 1) / mesh.tensor;
  return mesh.has_lines_within_hosts() ? Traffic{bytes, 0} : Traffic{0, bytes};
}

/// In both passes a token's rows go out and come back, to ranks that are all as likely.
inline Traffic expert_traffic(Mesh const& mesh, Place const& place, double routed_bytes) {
  Line const line{mesh.cluster, mesh.expert, mesh.tensor};
  return Traffic{real(line.on_a_host - 1), real(line.ranks - line.on_a_host)} *
         (4 * real(place.expert_layers) * routed_bytes / line.ranks);
}

/// A stage sends an activation on and a gradient back, unless it is at that end of the model.
inline Traffic pipeline_traffic(Mesh const& mesh, Workload const& work, Place const& place) {
  if (mesh.pipeline == 1) return {};
  double const bytes = real((2 * mesh.chunks - place.ends) * work.boundary_bytes);
  return mesh.cluster.hosts == 1 ? Traffic{bytes, 0} : Traffic{0, bytes};
}

/// What the first rank of a place sends in a step.
inline AxisTraffic traffic_of(Shapes const& shapes, Mesh const& mesh,
                              sl::ShardingConfig const& config, Workload const& work,
                              Place const& place) {
  double const rounds = real(work.rounds);
  AxisTraffic sent;
  sent.data = data_traffic(mesh, config, work, place) * rounds;
  if (!shapes.decoder) return sent;
  lm::llama::Config const& model = shapes.decoder->config;
  double const stream = real(work.pass_tokens) * model.width;
  double const routed = stream * model.experts_per_token * real(size_of(config.param_dtype));
  sent.pipeline = pipeline_traffic(mesh, work, place) * rounds;
  sent.expert = expert_traffic(mesh, place, routed) * rounds;
  sent.tensor =
      tensor_traffic(mesh, place, config.param_dtype, model.experts_per_token, stream) * rounds;
  return sent;
}

}  // namespace plan
