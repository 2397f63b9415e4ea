#pragma once

#include <shardlib/comm/mesh_shape.hpp>

#include <algorithm>
#include <string>

#include "lm/model/schedule.hpp"
#include "lm/model/sizes.hpp"

// A cluster, and how its ranks are laid out on the four axes.

namespace plan {

using sl::Index;

inline constexpr double gibibyte = 1 << 30;
inline constexpr int max_ranks = 1 << 20;

constexpr double real(auto count) { return static_cast<double>(count); }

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

/// The axes lie as train_llama's do: pipeline, data, expert and tensor, whose ranks are
/// consecutive.
struct Mesh {
  Cluster cluster;
  int pipeline = 1;
  int expert = 1;
  int tensor = 1;
  bool sequence_parallel = false;
  lm::Schedule schedule = lm::Schedule::one_f_one_b;
  /// The stages on each rank of a pipeline.
  int chunks = 1;
  int grains = 0;
  /// As in `lm::PassShape`.
  double expert_capacity = 0;

  /// The ranks that have one copy of the model between them.
  [[nodiscard]] Index copy_ranks() const { return Index{pipeline} * expert * tensor; }
  [[nodiscard]] bool divides_ranks() const { return cluster.ranks() % copy_ranks() == 0; }
  [[nodiscard]] int ranks_of_place() const { return cluster.ranks() / pipeline; }
  /// How many ranks take micro-batches of their own. The expert axis is carved from these.
  [[nodiscard]] int data_ranks() const { return ranks_of_place() / tensor; }
  [[nodiscard]] int data() const { return data_ranks() / expert; }
  [[nodiscard]] int data_ranks_per_host() const {
    return std::clamp(cluster.devices / tensor, 1, data_ranks());
  }
  [[nodiscard]] bool has_lines_within_hosts() const { return cluster.devices % tensor == 0; }

  [[nodiscard]] sl::MeshShape shape() const {
    return {{{lm::pipeline_axis, pipeline},
             {"data", data()},
             {lm::expert_axis, expert},
             {lm::tensor_axis, tensor}}};
  }

  /// As --mesh takes it.
  [[nodiscard]] std::string name() const {
    using sl::detail::concat;
    return concat(pipeline > 1 ? concat("pipeline=", pipeline, ',') : "", "data=", data(),
                  expert > 1 ? concat(",expert=", expert) : "", ",tensor=", tensor,
                  sequence_parallel ? " +sequence" : "");
  }

  /// What asks train_llama for it, each word after a space.
  [[nodiscard]] std::string flags() const {
    using sl::detail::concat;
    std::string words =
        concat(" --tensor ", tensor, sequence_parallel ? " --sequence-parallel" : "");
    if (pipeline > 1)
      words += concat(" --pipeline ", pipeline, " --pipeline-schedule ", name_of(schedule));
    if (pipeline > 1 && schedule == lm::Schedule::interleaved)
      words += concat(" --pipeline-chunks ", chunks);
    if (expert > 1) words += concat(" --expert ", expert);
    if (expert_capacity > 0) words += concat(" --expert-capacity ", expert_capacity);
    if (grains > 0) words += concat(" --grains ", grains);
    return words;
  }
};

}  // namespace plan
