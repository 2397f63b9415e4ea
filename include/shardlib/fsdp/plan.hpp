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

/// All that is decided about a sharded model before anything is allocated. Unit 0 is the root.
struct ShardingPlan {
  /// `cutting.slices` ranks share one replica of the model.
  ShardingPlan(ModelInfo const& model, std::vector<UnitSpec> specs, ShardingOptions const& options,
               Cutting const& cutting, DType param_dtype = DType::float32,
               bool is_offloaded = false);

  /// The elements of the longest slice of any unit's trained tensors.
  [[nodiscard]] Index largest_slice() const {
    return std::ranges::max(gradients.sizes) / shard_ranks;
  }

  /// The units other than the root, in the order in which a pass starts them.
  [[nodiscard]] std::vector<std::size_t> order_of(Pass pass) const;

  /// What ranks must agree on, a fact a line.
  [[nodiscard]] std::string describe() const;

  /// What the flat buffers mean. Checkpoints keep its hash, so its form can never change.
  [[nodiscard]] std::string describe_units() const;

  /// How many ranks share one replica, and so how many slices each flat buffer has.
  int shard_ranks;
  std::vector<UnitLayout> units;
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
