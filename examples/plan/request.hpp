#pragma once

#include <shardlib/embedding/planner.hpp>
#include <shardlib/train/sharding_config.hpp>

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "plan/shapes.hpp"

// What is to be planned: a model, a cluster, and whatever has been chosen already.

namespace plan {

/// One strategy and precision to estimate.
struct Choice {
  std::string strategy;
  std::string precision;
  sl::ShardingConfig sharding;
  sl::DType state_dtype = sl::DType::float32;
  /// What asks a trainer for it, each with a space before it. The two levels are left out.
  std::string flags{};
  /// Whether gathers and reductions have two levels, for a host of the mesh in question.
  bool has_two_levels = false;

  [[nodiscard]] bool is_lossy() const {
    return state_dtype != sl::DType::float32 ||
           sharding.options.gather_codec != sl::BlockCodec::none;
  }
};

/// The batches of a run of train_llama, in samples.
struct Batches {
  Index positions = 64;
  Index micro_batch = 4;
  std::optional<Index> global_batch{};
};

struct Request {
  Shapes shapes;
  sl::Tables tables;
  Mesh mesh;
  bool names_mesh = false;
  /// If there are none, activations are not counted, and a step has `tokens` for each device.
  std::optional<Batches> batches{};
  Index tokens = 8192;
  std::optional<double> average_decay{};
  /// What the trainers' flags for sharding say, or would say if none is given.
  Choice flagged{};
  bool tries_other_choices = true;
  /// Of each data rank of the mesh that was asked for, unless there is a global batch.
  Index micro_batches = 1;

  /// Whether the activations are those of a run that train_llama can make.
  [[nodiscard]] bool is_a_run() const {
    return batches && shapes.decoder && !shapes.decoder->refusal;
  }

  /// Of a micro-batch.
  [[nodiscard]] Index pass_tokens(Mesh const& on) const {
    return batches ? batches->micro_batch * batches->positions : tokens * on.tensor;
  }

  /// A longer pipeline has fewer data ranks, so each of them gets more micro-batches.
  [[nodiscard]] double step_tokens(Mesh const& on) const {
    if (batches && batches->global_batch) return real(*batches->global_batch * batches->positions);
    Index const rounds = (micro_batches * on.pipeline + mesh.pipeline - 1) / mesh.pipeline;
    return real(rounds * on.data_ranks()) * real(pass_tokens(on));
  }

  /// For the first place on the tensor and expert axes, which has the largest share of everything.
  [[nodiscard]] lm::PassShape pass_on(Mesh const& on, std::vector<int> slots) const {
    Index const samples = batches ? batches->micro_batch : 1;
    return {.samples = samples,
            .positions = pass_tokens(on) / samples,
            .tensor_ranks = on.tensor,
            .sequence_parallel = on.sequence_parallel,
            .grains = on.grains,
            .expert_ranks = on.expert,
            .slots = std::move(slots),
            .expert_capacity = on.expert_capacity};
  }
};

/// Parses the command line, and reads the model. There is no result if it has printed the help.
std::optional<Request> read_request(int argc, char const* const* argv);

}  // namespace plan
