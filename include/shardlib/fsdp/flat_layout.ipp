#pragma once

#include <shardlib/fsdp/flat_layout.hpp>

namespace shardlib {

SHARDLIB_BODY FlatLayout::FlatLayout(ModelInfo const& model, UnitSpec unit, int slices)
    : name_{std::move(unit.name)}, slices_{slices} {
  if (slices < 1) throw UsageError("cannot cut a unit into ", slices, " slices. Use 1 or more.");
  std::ranges::sort(unit.tensors);
  Index end = 0;
  for (TensorId const id : unit.tensors) {
    if (!entries_.empty() && entries_.back().id == id) {
      throw UsageError("unit ", detail::quote(name_), " lists ", detail::quote(model[id].name),
                       " twice. List a tensor once, even if it is tied.");
    }
    Index const begin = detail::round_up(end, detail::block_size);
    end = begin + model[id].shape.numel();
    entries_.push_back({id, model[id], {begin, end}});
  }
  slice_size_ = detail::round_up(detail::ceil_div<Index>(end, slices), detail::block_size);
}

SHARDLIB_BODY Range FlatLayout::part(Entry const& entry, int rank) const {
  Range const held = detail::clamp(slice(rank), entry.range);
  return {held.begin - entry.range.begin, held.end - entry.range.begin};
}

SHARDLIB_BODY FlatLayout::Entry const* FlatLayout::find(TensorId id) const {
  auto const found = std::ranges::lower_bound(entries_, id, {}, &Entry::id);
  return found == entries_.end() || found->id != id ? nullptr : &*found;
}

}  // namespace shardlib
