#pragma once

#include <shardlib/fsdp/flat_layout.hpp>
#include <shardlib/fsdp/options.hpp>

#include <string>
#include <vector>

namespace shardlib::detail {

/// Which buffer of a pool each unit uses.
struct PoolPlan {
  std::vector<std::size_t> buffer_of;
  /// Elements of each buffer: those of the largest unit that uses it.
  std::vector<Index> sizes;

  [[nodiscard]] Index total_size() const;
};

/// All that is decided about a sharded model before anything is allocated. Unit 0 is the root.
struct ShardingPlan {
  /// `slices` ranks share one replica of the model.
  ShardingPlan(ModelInfo const& model, std::vector<UnitSpec> units, ShardingOptions const& options,
               int slices, bool is_offloaded = false);

  /// Elements of a gathered unit: its trained tensors, and then its frozen ones.
  [[nodiscard]] Index gathered_size(std::size_t unit) const {
    return layouts[unit].size() + frozen[unit].size();
  }

  [[nodiscard]] Index largest_slice() const;

  /// The units other than the root, in the order in which a pass starts them.
  [[nodiscard]] std::vector<std::size_t> order_of(Pass pass) const;

  /// What ranks must agree on, a fact a line.
  [[nodiscard]] std::string describe(ShardingOptions const& options) const;

  /// What the flat buffers mean. Checkpoints keep its hash, so its form can never change.
  [[nodiscard]] std::string describe_units() const;

  int shards;
  /// By unit: its trained tensors, its frozen ones, and the units just inside it.
  std::vector<FlatLayout> layouts;
  std::vector<FlatLayout> frozen;
  std::vector<std::vector<std::size_t>> children;
  FlatLayout buffers;
  FlatLayout averaged_buffers;
  /// By tensor.
  std::vector<std::size_t> unit_of;
  PoolPlan gathers;
  PoolPlan gradients;

 private:
  static UnitSpec only(ModelInfo const& model, UnitSpec unit, TensorRole role, char const* suffix);
  static UnitSpec with_role(ModelInfo const& model, char const* name, TensorRole role);
  void add_root(ModelInfo const& model, std::vector<UnitSpec>& units);

  /// A unit lies in the nearest one before it that is less deep.
  void nest(std::vector<UnitSpec> const& units);

  /// Units of one depth take turns in up to `limit` buffers. Nested units are live together, so
  /// each depth has buffers of its own.
  [[nodiscard]] PoolPlan plan_pool(std::vector<UnitSpec> const& units, std::size_t limit,
                                   bool with_frozen) const;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/fsdp/plan.ipp>
#endif
