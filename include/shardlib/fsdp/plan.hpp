#pragma once

#include <shardlib/fsdp/options.hpp>
#include <shardlib/fsdp/unit_layout.hpp>

#include <string>
#include <vector>

namespace shardlib::detail {

/// Which buffer of a pool each unit uses.
struct PoolPlan {
  std::vector<std::size_t> buffer_of;
  /// The elements of each buffer, which are those of the largest unit that uses it.
  std::vector<Index> sizes;

  [[nodiscard]] Index total_size() const;
};

/// All that is decided about a sharded model before anything is allocated. Unit 0 is the root.
struct ShardingPlan {
  /// `slices` ranks share one replica of the model.
  ShardingPlan(ModelInfo const& model, std::vector<UnitSpec> specs, ShardingOptions const& options,
               int slices, DType param_dtype = DType::float32, bool is_offloaded = false);

  /// The elements of the longest slice of any unit's trained tensors.
  [[nodiscard]] Index largest_slice() const;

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

 private:
  /// Puts the root first, with the tensors that no other unit has.
  void add_root(ModelInfo const& model, std::vector<UnitSpec>& specs);

  /// A unit lies in the nearest one before it that is less deep.
  void nest(std::vector<UnitSpec> const& specs);

  /// Units of one depth take turns in up to `limit` buffers. Nested units are live together, so
  /// each depth has buffers of its own.
  [[nodiscard]] PoolPlan plan_pool(std::vector<UnitSpec> const& specs, std::size_t limit,
                                   bool with_frozen) const;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/fsdp/plan.ipp>
#endif
