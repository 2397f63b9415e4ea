#pragma once

#include <shardlib/fsdp/flat_layout.hpp>

#include <algorithm>
#include <numeric>

namespace shardlib {
namespace detail {

/// How many elements of its flat buffer one element of a tensor takes.
inline Index width_in_buffer(std::optional<DType> own_dtype) {
  return static_cast<Index>(size_of(own_dtype.value_or(DType::uint8)));
}

/// The e-th of the experts that a local tensor stacks.
inline LocalTensor one_expert(LocalTensor local, Index e) {
  local.shape[0] = 1;
  for (LocalTensor::Part& part : local.parts) {
    part.box.offsets[0] += e;
    part.box.sizes[0] = 1;
  }
  return local;
}

/// Lays out a place's share of a tensor, from the element `begin` on.
inline FlatLayout::Entry entry_at(ModelInfo const& model, TensorId id,
                                  std::span<AxisLayout const> layouts, MeshShape const& grid,
                                  int place, Index begin) {
  FlatLayout::Entry entry{
      id,
      model[id],
      {begin, begin},
      model.own_dtype_of(id),
      {layouts.begin(), layouts.end()},
      local_grains(model[id], layouts, {model.grain_axis(), model.grains()}, grid, place)};
  for (AxisLayout const& layout : layouts) {
    if (model.grains() == 0 || !std::holds_alternative<Split>(layout)) continue;
    (axis_of(layout) == model.grain_axis() ? entry.is_in_grains : entry.has_experts_apart) = true;
  }
  auto const append = [&](LocalTensor local) {
    Index const first = round_up(entry.range.end, block_size);
    entry.range.end = first + local.shape.numel() * width_in_buffer(entry.own_dtype);
    entry.arrays.push_back({std::move(local), {first, entry.range.end}});
  };
  for (LocalTensor const& grain : entry.grains) {
    // Each expert starts a block, so that a norm's blocks are the same at any expert degree.
    Index const experts = entry.has_experts_apart ? grain.shape[0] : 0;
    for (Index e = 0; e < experts; ++e) append(one_expert(grain, e));
    if (experts == 0) append(grain);
  }
  return entry;
}

}  // namespace detail

SHARDLIB_BODY FlatLayout::FlatLayout(ModelInfo const& model, UnitSpec unit, int slices,
                                     MeshShape grid, int place)
    : name_{std::move(unit.name)}, slices_{slices}, grid_{std::move(grid)}, place_{place} {
  if (slices < 1) throw UsageError("cannot cut a unit into ", slices, " slices. Use 1 or more.");
  bool const has_stages = grid_.has(model.stage_axis());
  if (has_stages && grid_.index_of(model.stage_axis()) != 0)
    throw UsageError("the axis of the stages is not the grid's first. Put it there.");
  // The used size so far, at each place of the pipeline.
  std::vector<Index> ends(static_cast<std::size_t>(has_stages ? grid_.axes.front().size : 1));
  int const stride = grid_.size() / static_cast<int>(ends.size());
  auto const own = static_cast<std::size_t>(place / stride);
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
    entries_.push_back(detail::entry_at(model, id, layouts, grid_, place,
                                        detail::round_up(ends[own], detail::block_size)));
    std::vector<int> const holders = detail::places_holding(layouts, static_cast<int>(ends.size()));
    // No place of a stage has a larger share than its first.
    int const first = holders.front() * stride;
    Index const room =
        (place == first ? entries_.back() : detail::entry_at(model, id, layouts, grid_, first, 0))
            .range.size();
    for (int const holder : holders) {
      Index& end = ends[static_cast<std::size_t>(holder)];
      end = detail::round_up(end, detail::block_size) + room;
    }
  }
  used_size_ = ends[own];
  slice_size_ = detail::round_up(detail::ceil_div<Index>(used_size_, slices), detail::block_size);
  Index const before = std::reduce(ends.begin(), ends.begin() + place / stride);
  Index const all = std::reduce(ends.begin(), ends.end());
  joint_shape_ = grid_.size() == 1 ? Shape{all} : Shape{stride, all};
  joint_box_ =
      grid_.size() == 1 ? Box::whole({all}) : Box{{place % stride, before}, {1, used_size_}};
}

SHARDLIB_BODY Range FlatLayout::part(Entry const& entry, int rank, std::size_t array) const {
  Range const range = entry.arrays.at(array).range;
  Range const held = detail::clamp(slice(rank), range);
  Index const width = detail::width_in_buffer(entry.own_dtype);
  return {(held.begin - range.begin) / width, (held.end - range.begin) / width};
}

SHARDLIB_BODY Range FlatLayout::blocks_in_slice(Entry const& entry, int rank) const {
  Range const own = slice(rank);
  Range const held = detail::clamp(
      {entry.range.begin, detail::round_up(entry.range.end, detail::block_size)}, own);
  return {held.begin - own.begin, held.end - own.begin};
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
