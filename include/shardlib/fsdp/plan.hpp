#pragma once

#include <shardlib/fsdp/options.hpp>
#include <shardlib/fsdp/unit_layout.hpp>

#include <algorithm>
#include <numeric>
#include <string>
#include <vector>

namespace shardlib::detail {

/// Which buffer of a pool each unit uses.
struct PoolPlan {
  std::vector<std::size_t> buffer_of;
  /// The elements of each buffer, which are those of the largest unit that uses it.
  std::vector<Index> sizes;

  [[nodiscard]] Index total_size() const { return std::reduce(sizes.begin(), sizes.end()); }
};

/// Which stages of a pipeline a rank has.
struct OwnStages {
  /// Those of the whole model.
  int count = 1;
  /// The size of the pipeline's axis, and this rank's place there.
  int places = 1;
  int place = 0;

  [[nodiscard]] bool has(int stage) const {
    return stage >= 0 && stage < count && stage % places == place;
  }
  [[nodiscard]] int last() const { return place + (count - 1 - place) / places * places; }
};

/// All that is decided about a sharded model's tensors, or one class of them, before anything is
/// allocated. Unit 0 is the root.
struct ShardingPlan {
  /// `cutting.slices` ranks share one replica of the model.
  ShardingPlan(ModelInfo const& model, std::vector<UnitSpec> specs, ShardingOptions const& options,
               Cutting const& cutting, DType param_dtype = DType::float32,
               bool is_offloaded = false);

  /// The elements of the longest slice of any unit's trained tensors.
  [[nodiscard]] Index largest_slice() const {
    return std::ranges::max(gradients.sizes) / shard_ranks;
  }

  /// Whether a unit has a tensor of that stage, of any class.
  [[nodiscard]] bool is_at(std::size_t unit, int stage) const {
    return stages_of_unit[unit].empty() || std::ranges::binary_search(stages_of_unit[unit], stage);
  }

  /// This rank's units other than the root, in the order in which a pass starts them.
  [[nodiscard]] std::vector<std::size_t> order_of(Pass pass) const;

  /// What ranks must agree on, a fact a line.
  [[nodiscard]] std::string describe() const;

  /// What the flat buffers mean. Checkpoints keep its hash, so its form can never change.
  [[nodiscard]] std::string describe_units() const;

  /// How many ranks share one replica, and so how many slices each flat buffer has.
  int shard_ranks;
  /// The model's count of grains, or 0.
  int grains;
  OwnStages stages;
  std::vector<UnitLayout> units;
  /// For each unit, the stages of its tensors, in order. With none, it is at every stage.
  std::vector<std::vector<int>> stages_of_unit;
  /// For each unit, whether this rank's engine may visit it: it is the root, or it or a unit inside
  /// it is at one of the rank's stages.
  std::vector<bool> is_own;
  /// For each unit, the units just inside it.
  std::vector<std::vector<std::size_t>> children;
  FlatLayout buffers;
  FlatLayout averaged_buffers;
  /// Each tensor's unit, by id.
  std::vector<std::size_t> unit_of;
  PoolPlan gathers;
  PoolPlan gradients;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/fsdp/plan.ipp>
#endif
