#pragma once

#include <shardlib/fsdp/flat_layout.hpp>

namespace shardlib {
namespace detail {

/// How many elements of its flat buffer one element of a tensor takes.
inline Index width_in_buffer(std::optional<DType> own_dtype) {
  return static_cast<Index>(size_of(own_dtype.value_or(DType::uint8)));
}

}  // namespace detail

SHARDLIB_BODY FlatLayout::FlatLayout(ModelInfo const& model, UnitSpec unit, int slices,
                                     MeshShape grid, int place)
    : name_{std::move(unit.name)}, slices_{slices}, grid_{std::move(grid)}, place_{place} {
  if (slices < 1) throw UsageError("cannot cut a unit into ", slices, " slices. Use 1 or more.");
  std::ranges::sort(unit.tensors);
  for (TensorId const id : unit.tensors) {
    std::optional<DType> const dtype = model.own_dtype_of(id);
    if (!entries_.empty() && entries_.back().id == id) {
      throw UsageError("unit ", detail::quote(name_), " lists ", detail::quote(model[id].name),
                       " twice. List a tensor once, even if it is tied.");
    }
    if (!entries_.empty() && entries_.back().own_dtype.has_value() != dtype.has_value()) {
      throw UsageError("only one of ", detail::quote(entries_.back().info.name), " and ",
                       detail::quote(model[id].name),
                       " has a dtype of its own. Give each kind its own layout.");
    }
    std::span<AxisLayout const> const layouts = model.layouts_of(id);
    LocalTensor local = detail::local_tensor(model[id], layouts, grid_, place);
    Index const begin = detail::round_up(used_size_, detail::block_size);
    auto const end_of = [&](LocalTensor const& held) {
      return begin + held.shape.numel() * detail::width_in_buffer(dtype);
    };
    Range const range{begin, end_of(local)};
    // No place has a larger share than the first.
    used_size_ =
        place == 0 ? range.end : end_of(detail::local_tensor(model[id], layouts, grid_, 0));
    entries_.push_back(
        {id, model[id], range, dtype, {layouts.begin(), layouts.end()}, std::move(local)});
  }
  slice_size_ = detail::round_up(detail::ceil_div<Index>(used_size_, slices), detail::block_size);
}

SHARDLIB_BODY Range FlatLayout::part(Entry const& entry, int rank) const {
  Range const held = detail::clamp(slice(rank), entry.range);
  Index const width = detail::width_in_buffer(entry.own_dtype);
  return {(held.begin - entry.range.begin) / width, (held.end - entry.range.begin) / width};
}

SHARDLIB_BODY FlatLayout::Entry const* FlatLayout::find(TensorId id) const {
  auto const found = std::ranges::lower_bound(entries_, id, {}, &Entry::id);
  return found == entries_.end() || found->id != id ? nullptr : &*found;
}

SHARDLIB_BODY FlatLayout::Entry const& FlatLayout::operator[](TensorId id) const {
  if (Entry const* const entry = find(id)) return *entry;
  throw UsageError("tensor number ", id.index, " of the model is not in the flat buffer ",
                   detail::quote(name_), ". Use a trained tensor of that unit.");
}

}  // namespace shardlib
