#pragma once

#include <shardlib/embedding/planner.hpp>
#include <shardlib/train/sharding_config.hpp>

#include <algorithm>
#include <optional>
#include <string>

#include "plan/shapes.hpp"

// What is to be planned: a model, a cluster, and whatever has been chosen already.

namespace plan {

inline constexpr double gibibyte = 1 << 30;
inline constexpr int max_ranks = 1 << 20;

/// The hardware to plan for. Sizes are in GiB, bandwidths are in GB/s, and all are for one device.
struct Cluster {
  int hosts = 1;
  int devices = 8;
  double memory = 80;
  /// What is left free, for activations that are not counted.
  double set_aside = 0;
  double memory_bandwidth = 2500;
  double host_bandwidth = 300;
  double network_bandwidth = 45;
  double teraflops = 400;
  bool is_cpu = false;

  [[nodiscard]] int ranks() const { return hosts * devices; }
};

/// A cluster's ranks as data ranks by tensor ranks. Those of a tensor line are consecutive.
struct Mesh {
  Cluster cluster;
  int tensor = 1;
  bool sequence_parallel = false;

  [[nodiscard]] int data() const { return cluster.ranks() / tensor; }
  [[nodiscard]] int data_ranks_per_host() const { return std::max(cluster.devices / tensor, 1); }
  [[nodiscard]] bool has_lines_within_hosts() const { return cluster.devices % tensor == 0; }

  [[nodiscard]] sl::MeshShape shape() const {
    return {{{"data", data()}, {lm::tensor_axis, tensor}}};
  }

  /// As --mesh takes it.
  [[nodiscard]] std::string name() const {
    return sl::detail::concat("data=", data(), ",tensor=", tensor,
                              sequence_parallel ? " +sequence" : "");
  }
};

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
  /// By default each data rank has one micro-batch.
  std::optional<Index> global_batch{};

  [[nodiscard]] Index samples_of_step(Mesh const& mesh) const {
    return global_batch.value_or(micro_batch * mesh.data());
  }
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
};

/// Parses the command line, and reads the model. There is no result if it has printed the help.
std::optional<Request> read_request(int argc, char const* const* argv);

}  // namespace plan
