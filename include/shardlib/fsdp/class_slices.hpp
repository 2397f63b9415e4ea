#pragma once

#include <shardlib/fsdp/flat_unit.hpp>
#include <shardlib/fsdp/shard_groups.hpp>
#include <shardlib/fsdp/tensor_class.hpp>

#include <vector>

namespace shardlib::detail {

/// This rank's slices of one class of tensors, with the groups that share them.
template <class Place>
struct ClassSlices {
  /// Collective. `planned` must outlive this.
  ClassSlices(Group<Place> const& holders, TensorClass const& planned, Numerics const& numerics)
      : kind{planned},
        groups{holders, kind.mesh, kind.options},
        gathers_in_place{kind.gathers_in_place(numerics, groups.shard.shares_memory())} {
    units.reserve(kind.plan.units.size());
    for (UnitLayout const& layout : kind.plan.units) {
      // Replicas take turns at being primary, which spreads the work of measuring and saving.
      bool const primary = std::ssize(units) % groups.replicate.size() == groups.replicate.rank();
      units.emplace_back(groups.shard, layout, kind.format(numerics, primary));
    }
  }

  TensorClass const& kind;
  ShardGroups<Place> groups;
  bool gathers_in_place;
  std::vector<FlatUnit<Place>> units;
};

}  // namespace shardlib::detail
