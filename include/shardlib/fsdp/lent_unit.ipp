#pragma once

#include <shardlib/fsdp/lent_unit.hpp>

namespace shardlib::detail {

/// The elements from the start of a flat buffer to a portion of a tensor, and that portion's shape.
inline std::pair<Index, Shape> find_portion(FlatLayout::Entry const& entry,
                                            Portion const& portion) {
  if (!portion.expert && (entry.has_experts_apart || (entry.is_in_grains && !portion.grain))) {
    throw UsageError(quote(entry.info.name),
                     " is cut into grains, which lie apart. Ask for each with ",
                     entry.has_experts_apart ? "`expert`." : "`grain`.");
  }
  std::size_t const grain =
      checked_grain(entry.info, portion.grain.value_or(0), entry.grains.size());
  Shape const& stacked = entry.grains[grain].shape;
  if (!portion.expert) return {entry.arrays[grain].range.begin, stacked};

  Index const e = *portion.expert;
  Index const experts = stacked.ndim() == 0 ? 0 : stacked[0];
  if (e < 0 || e >= experts) {
    throw UsageError("this rank has no expert ", e, " of ", quote(entry.info.name),
                     ". Count its own from 0, of which it has ", experts, '.');
  }
  Shape const one{std::span{stacked.begin() + 1, stacked.end()}};
  if (entry.has_experts_apart)
    return {entry.arrays[grain * static_cast<std::size_t>(experts) + static_cast<std::size_t>(e)]
                .range.begin,
            one};
  Range const all = entry.arrays[grain].range;
  return {all.begin + all.size() / experts * e, one};
}

SHARDLIB_BODY bool LentUnit::has(TensorId id, bool are_weights) const {
  UnitLayout const& unit = is_expert(id) ? *expert_layout : *layout;
  FlatLayout::Entry const* const entry = are_weights ? unit.find(id) : unit.trained.find(id);
  return entry != nullptr && entry->is_held() && (!stage || entry->is_at(*stage));
}

SHARDLIB_BODY FlatLayout::Entry const& LentUnit::entry_of(TensorId id, bool are_weights) const {
  UnitLayout const& unit = is_expert(id) ? *expert_layout : *layout;
  FlatLayout::Entry const* const found = are_weights ? unit.find(id) : nullptr;
  FlatLayout::Entry const& entry = found != nullptr ? *found : unit.trained_entry(id);
  if (entry.is_held() && (!stage || entry.is_at(*stage))) return entry;
  throw UsageError(quote(entry.info.name), " is at stage ", join(stages_of(entry.layouts), " and "),
                   stage ? concat(", but this pass is of stage ", *stage) : ", on other ranks",
                   ". Place it at each stage that uses it.");
}

SHARDLIB_BODY LentUnit::Located LentUnit::locate(TensorId id, Portion const& portion,
                                                 bool are_weights) const {
  require_live(are_weights);
  FlatLayout::Entry const& entry = entry_of(id, are_weights);
  bool const is_of_experts = is_expert(id);
  UnitLayout const& unit = is_of_experts ? *expert_layout : *layout;
  Gathered const& whole = is_of_experts ? expert_buffers : buffers;
  auto const [first, shape] = find_portion(entry, portion);
  if (entry.own_dtype)
    return {advance(whole.typed, first, DType::uint8), shape, *entry.own_dtype, &entry};
  if (are_weights) {
    void const* const flat = unit.frozen.find(id) != nullptr ? whole.frozen : whole.trained;
    return {advance(flat, first, unit.param_dtype), shape, unit.param_dtype, &entry};
  }
  int const count = is_of_experts ? sources : 1;
  int const source = portion.source.value_or(entry.has_experts_apart ? -1 : 0);
  if (source < 0 || source >= count) {
    throw UsageError("each expert of ", quote(entry.info.name), " has a gradient for each of ",
                     count, " sources. Give `expert` one below `gradient_sources()`.");
  }
  return {advance(whole.trained, source * unit.trained.size() + first, unit.param_dtype), shape,
          unit.param_dtype, &entry};
}

SHARDLIB_BODY void LentUnit::require_live(bool are_weights) const {
  if (frees == nullptr || *frees == frees_when_lent) return;
  throw UsageError("this view of ", quote(layout->name()), " ended with the call of ",
                   are_weights ? "`free`. Use the one that the next `gather` returns."
                               : "`reduce`. Use the one that `gradients` returns next.");
}

SHARDLIB_BODY void LentUnit::require_flat() const {
  if (expert_layout == nullptr || expert_layout->trained.entries().empty()) return;
  throw UsageError("unit ", quote(layout->name()), " is not one flat buffer, because ",
                   quote(expert_layout->trained.entries().front().info.name),
                   " is sharded over other ranks than the rest. Ask for each tensor by its id.");
}

}  // namespace shardlib::detail
