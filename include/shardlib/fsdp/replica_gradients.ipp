#pragma once

#include <shardlib/fsdp/replica_gradients.hpp>

#include <algorithm>

namespace shardlib::detail {

/// The gradients of the tensors that have copies: the first's parts of them, or else the others'.
inline std::vector<HeldTensor> copied_gradients(std::span<FlatSlices const* const> units,
                                                bool of_firsts) {
  std::vector<HeldTensor> tensors;
  for (FlatSlices const* const unit : units) {
    for (FlatLayout::Entry const& entry : unit->layout().entries()) {
      if (std::ranges::none_of(entry.local.parts, &LocalTensor::Part::has_copies)) continue;
      std::vector<Shard> gradients;
      DType dtype{};
      for (Shard const& master : unit->shards_of(entry)) {
        Parameter const& parameter = unit->parameters().data()[&master - unit->shards().data()];
        dtype = parameter.gradient_dtype;
        LocalTensor::Part const& part = unit->part_of(master);
        if (!part.has_copies || part.primary != of_firsts) continue;
        Shard& gradient = gradients.emplace_back(master);
        gradient.data = parameter.gradient;
        gradient.dtype = dtype;
      }
      tensors.push_back({entry.info.name, entry.info.shape, dtype, pieces_of(gradients)});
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
