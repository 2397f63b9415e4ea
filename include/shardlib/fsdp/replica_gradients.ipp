#pragma once

#include <shardlib/fsdp/replica_gradients.hpp>

#include <algorithm>

namespace shardlib::detail {

SHARDLIB_BODY std::vector<Shard> gradient_shards(
    FlatSlices const& unit, FlatLayout::Entry const& entry,
    Callback<bool(LocalTensor::Part const&, Shard&)> takes) {
  std::vector<Shard> gradients;
  for (Shard const& master : unit.shards_of(entry)) {
    Parameter const& parameter = unit.parameters().data()[&master - unit.shards().data()];
    Shard gradient = master;
    gradient.data = parameter.gradient;
    gradient.dtype = parameter.gradient_dtype;
    if (takes(unit.part_of(master), gradient)) gradients.push_back(gradient);
  }
  return gradients;
}

/// The gradients of the tensors that have copies: the first's parts of them, or else the others'.
inline std::vector<HeldTensor> copied_gradients(std::span<FlatSlices const* const> units,
                                                bool of_firsts) {
  auto const takes = [&](LocalTensor::Part const& part, Shard& /*gradient*/) {
    return part.has_copies && part.primary == of_firsts;
  };
  std::vector<HeldTensor> tensors;
  for (FlatSlices const* const unit : units) {
    for (FlatLayout::Entry const& entry : unit->layout().entries()) {
      if (std::ranges::none_of(entry.grains.front().parts, &LocalTensor::Part::has_copies))
        continue;
      tensors.push_back({entry.info.name, entry.info.shape,
                         unit->parameters().front().gradient_dtype,
                         pieces_of(gradient_shards(*unit, entry, takes))});
    }
  }
  return tensors;
}

SHARDLIB_BODY ReplicaGradients::ReplicaGradients(AnyGroup const& world,
                                                 std::span<FlatSlices const* const> units)
    : mover_{world, default_staging_bytes},
      firsts_{exchange_layouts(world.host(), copied_gradients(units, true))},
      copies_{exchange_layouts(world.host(), copied_gradients(units, false))} {
  world.host().together("the gradients of replicas", [&] {
    plan_ = {firsts_, copies_, world.rank(), world.size()};
    mover_.reserve(plan_, world.stream());
  });
}

}  // namespace shardlib::detail
