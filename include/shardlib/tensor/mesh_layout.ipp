#pragma once

#include <shardlib/tensor/mesh_layout.hpp>

#include <algorithm>
#include <utility>

namespace shardlib {

SHARDLIB_BODY std::string const& axis_of(AxisLayout const& layout) {
  return std::visit([](auto const& each) -> std::string const& { return each.axis; }, layout);
}

SHARDLIB_BODY Index LocalTensor::global_index(Shape const& whole, Index local) const {
  if (parts.size() == 1) return parts.front().box.global_index(whole, local);
  Index inner = 1;
  for (int dim = joined_dim + 1; dim < shape.ndim(); ++dim) inner *= shape[dim];
  Index const outer = local / (shape[joined_dim] * inner);
  Index within = local % (shape[joined_dim] * inner);
  for (auto part = parts.begin();; ++part) {
    Index const run = part->box.sizes[joined_dim] * inner;
    if (within < run) return part->box.global_index(whole, outer * run + within);
    within -= run;
  }
}

namespace detail {

inline constexpr int most_stages = 1 << 16;

inline std::vector<Segment> segments_of(Split const& split, Shape const& shape) {
  return split.segments.empty() ? std::vector<Segment>{shape[split.dim]} : split.segments;
}

/// Whether a rank's share of the dimension may be more than one box, or a copy of another's.
inline bool is_fused(Split const& split) {
  return split.segments.size() > 1 || (!split.segments.empty() && split.segments.front().repeats);
}

template <class... Words>
[[noreturn]] void refuse_layout(TensorInfo const& tensor, std::string const& axis,
                                Words const&... words) {
  throw UsageError("cannot place ", quote(tensor.name), ' ', tensor.shape, " on the axis ",
                   quote(axis), ": ", words...);
}

inline void check_split(TensorInfo const& tensor, Split const& split) {
  if (split.dim < 0 || split.dim >= tensor.shape.ndim()) {
    refuse_layout(tensor, split.axis, "it has no dimension ", split.dim,
                  ". Count its dimensions from 0, the outermost.");
  }
  if (split.groups < 1)
    refuse_layout(tensor, split.axis, "it has ", split.groups, " groups. Use 1 or more.");
  Index left = tensor.shape[split.dim];
  for (Segment const& segment : segments_of(split, tensor.shape)) {
    if (segment.size < 0 || segment.block < 1 || segment.size % split.groups != 0 ||
        segment.size / split.groups % segment.block != 0) {
      refuse_layout(tensor, split.axis, "a segment of ", segment.size, " is not ", split.groups,
                    " equal groups of whole blocks of ", segment.block, ". Check those sizes.");
    }
    left = std::max<Index>(left - segment.size, -1);
  }
  if (left == 0) return;
  refuse_layout(tensor, split.axis, "its segments do not add up to the ", tensor.shape[split.dim],
                " of dimension ", split.dim, ". Give the size of each of the joined tensors.");
}

SHARDLIB_BODY std::vector<int> stages_of(std::span<AxisLayout const> layouts) {
  std::vector<int> stages;
  for (AxisLayout const& layout : layouts) {
    auto const* const at = std::get_if<At>(&layout);
    if (at != nullptr && std::ranges::count(stages, at->stage) == 0) stages.push_back(at->stage);
  }
  std::ranges::sort(stages);
  return stages;
}

SHARDLIB_BODY bool is_at(std::span<AxisLayout const> layouts, int stage) {
  bool has_stage = false;
  for (AxisLayout const& layout : layouts) {
    auto const* const at = std::get_if<At>(&layout);
    if (at != nullptr && at->stage == stage) return true;
    has_stage |= at != nullptr;
  }
  return !has_stage;
}

SHARDLIB_BODY std::vector<int> places_holding(std::span<AxisLayout const> layouts, int places) {
  std::vector<int> const stages = stages_of(layouts);
  std::vector<int> holders;
  for (int place = 0; stages.empty() && place < places; ++place) holders.push_back(place);
  for (int const stage : stages) {
    if (std::ranges::count(holders, stage % places) == 0) holders.push_back(stage % places);
  }
  return holders;
}

SHARDLIB_BODY Split const* split_along(std::span<AxisLayout const> layouts, std::string_view axis) {
  auto const layout = std::ranges::find(layouts, axis, axis_of);
  return layout == layouts.end() ? nullptr : std::get_if<Split>(&*layout);
}

SHARDLIB_BODY void check_grains(TensorInfo const& tensor, AxisLayout const& layout,
                                Grains const& grains) {
  if (grains.count == 0) return;
  if (std::holds_alternative<PartialGradient>(layout)) {
    refuse_layout(tensor, axis_of(layout),
                  "the model has grains, and each rank's addend would be rounded by itself. Sum "
                  "the grains' addends in order, write the whole gradient, and leave the tensor "
                  "replicated.");
  }
  auto const* const split = std::get_if<Split>(&layout);
  if (split == nullptr) return;
  if (split->axis != grains.axis && (split->dim != 0 || is_fused(*split))) {
    refuse_layout(tensor, split->axis, "the model has its grains along ", quote(grains.axis),
                  ", so any other axis can only share out experts. Split it along that one.");
  }
  bool const has_groups =
      split->groups > 1 || std::ranges::any_of(split->segments, &Segment::repeats);
  if (split->axis != grains.axis || !has_groups || grains.count <= split->groups) return;
  refuse_layout(tensor, split->axis, "a grain holds whole groups, such as key-value heads, and ",
                grains.count, " grains are more than its ", split->groups, ". Use at most ",
                split->groups, '.');
}

SHARDLIB_BODY void check_layout(TensorInfo const& tensor, std::span<AxisLayout const> earlier,
                                AxisLayout const& added) {
  std::string const& axis = axis_of(added);
  auto const* const split = std::get_if<Split>(&added);
  if (split != nullptr) check_split(tensor, *split);
  auto const* const at = std::get_if<At>(&added);
  if (at != nullptr && (at->stage < 0 || at->stage >= most_stages)) {
    refuse_layout(tensor, axis, "there is no stage ", at->stage, ". Use 0 to ", most_stages - 1,
                  '.');
  }
  for (AxisLayout const& layout : earlier) {
    if (axis_of(layout) == axis && (at == nullptr || !std::holds_alternative<At>(layout)))
      refuse_layout(tensor, axis, "it is on that axis already. Place it once on each.");
    auto const* const other = std::get_if<Split>(&layout);
    if (split == nullptr || other == nullptr) continue;
    if (other->dim == split->dim) {
      refuse_layout(tensor, axis, quote(other->axis), " splits dimension ", split->dim,
                    " already. Make the two axes one.");
    }
    if (is_fused(*other) && is_fused(*split)) {
      refuse_layout(tensor, axis, "dimension ", other->dim,
                    " has segments already. Declare it as several tensors.");
    }
  }
}

/// The share of a segment that one of `places` gets. `sharers` of them have the same groups.
inline Range share_of_segment(Segment const& segment, Index groups, int place, int places,
                              int sharers) {
  Index const group_size = segment.size / groups;
  Range const own = even_share(groups, place / sharers, places / sharers);
  if (sharers == 1 || segment.repeats) return {own.begin * group_size, own.end * group_size};
  Range const blocks = even_share(group_size / segment.block, place % sharers, sharers);
  return {own.begin * group_size + blocks.begin * segment.block,
          own.begin * group_size + blocks.end * segment.block};
}

/// Narrows a local tensor to its share along one axis.
inline void apply_split(LocalTensor& local, TensorInfo const& tensor, Split const& split,
                        std::size_t axis, int place, int places) {
  if (places > split.groups && places % split.groups != 0) {
    refuse_layout(tensor, split.axis, "the axis has ", places, " ranks, which is more than the ",
                  split.groups, " groups and no multiple of them. Use at most ", split.groups,
                  " ranks, or a multiple.");
  }
  int const sharers = places > split.groups ? static_cast<int>(places / split.groups) : 1;
  std::vector<LocalTensor::Part> parts;
  Index start = 0;
  local.shape[split.dim] = 0;
  for (Segment const& segment : segments_of(split, tensor.shape)) {
    Range const share = share_of_segment(segment, split.groups, place, places, sharers);
    for (LocalTensor::Part part : local.parts) {
      part.box.offsets[split.dim] = start + share.begin;
      part.box.sizes[split.dim] = share.size();
      if (segment.repeats && sharers > 1) {
        part.has_copies = true;
        part.primary &= place % sharers == 0;
        part.addends[axis] = sharers;
      }
      parts.push_back(std::move(part));
    }
    local.shape[split.dim] += share.size();
    start += segment.size;
  }
  if (split.segments.size() > 1) local.joined_dim = split.dim;
  local.parts = std::move(parts);
}

/// Leaves a local tensor only at the places of its stages.
inline void apply_stages(LocalTensor& local, std::span<AxisLayout const> layouts, int place,
                         int places) {
  std::vector<int> const holders = places_holding(layouts, places);
  local.is_held = std::ranges::count(holders, place) > 0;
  for (LocalTensor::Part& part : local.parts) {
    part.has_copies |= holders.size() > 1;
    part.primary &= place == holders.front();
    if (!local.is_held && local.shape.ndim() > 0) part.box.sizes[0] = 0;
  }
  if (local.is_held) return;
  if (local.shape.ndim() == 0) local.shape = {0};
  local.shape[0] = 0;
}

/// A rank's tensor if the axis of the grains had a place for each, and the rank were at `grain`.
inline LocalTensor local_grain(TensorInfo const& tensor, std::span<AxisLayout const> layouts,
                               Grains const& grains, MeshShape const& mesh, int rank, int grain) {
  LocalTensor local{tensor.shape, 0, {{Box::whole(tensor.shape)}}};
  local.parts.front().addends.assign(mesh.axes.size(), 1);
  auto const split_at = [&](Split const& split, std::size_t axis, int place, int places) {
    bool const is_cut = grains.count > 0 && split.axis == grains.axis;
    apply_split(local, tensor, split, axis, is_cut ? grain : place, is_cut ? grains.count : places);
  };
  std::pair pipeline{0, 1};
  for (std::size_t axis = 0; axis < mesh.axes.size(); ++axis) {
    auto const layout = std::ranges::find(layouts, mesh.axes[axis].name, axis_of);
    int const place = mesh.coordinate(rank, axis);
    int const places = mesh.axes[axis].size;
    if (layout != layouts.end() && std::holds_alternative<Split>(*layout)) {
      split_at(std::get<Split>(*layout), axis, place, places);
    } else if (layout != layouts.end() && std::holds_alternative<At>(*layout)) {
      pipeline = {place, places};
    } else {
      for (LocalTensor::Part& part : local.parts) {
        part.has_copies |= places > 1;
        part.primary &= place == 0;
        if (layout != layouts.end() && std::holds_alternative<PartialGradient>(*layout))
          part.addends[axis] = places;
      }
    }
  }
  for (AxisLayout const& layout : layouts) {
    auto const* const split = std::get_if<Split>(&layout);
    if (split != nullptr && !mesh.has(split->axis)) split_at(*split, 0, 0, 1);
  }
  for (LocalTensor::Part& part : local.parts) part.primary_in_stage = part.primary;
  apply_stages(local, layouts, pipeline.first, pipeline.second);
  return local;
}

SHARDLIB_BODY std::vector<LocalTensor> local_grains(TensorInfo const& tensor,
                                                    std::span<AxisLayout const> layouts,
                                                    Grains const& grains, MeshShape const& mesh,
                                                    int rank) {
  for (AxisLayout const& layout : layouts) {
    // With one rank, every axis has the size 1 whatever it is called.
    if (mesh.size() == 1 || mesh.has(axis_of(layout))) continue;
    refuse_layout(tensor, axis_of(layout),
                  "the ranks have no such axis. Make them a Mesh that has it, if only of size 1.");
  }
  Range own{0, 1};
  if (grains.count > 0 && split_along(layouts, grains.axis) != nullptr) {
    int const places = mesh.has(grains.axis) ? mesh.size(grains.axis) : 1;
    if (places > grains.count) {
      refuse_layout(tensor, grains.axis, "the axis has ", places, " ranks, but the model has only ",
                    grains.count, " grains for them. Use fewer ranks there, or more grains.");
    }
    own = even_share(grains.count,
                     places == 1 ? 0 : mesh.coordinate(rank, mesh.index_of(grains.axis)), places);
  }
  std::vector<LocalTensor> all;
  for (Index grain = own.begin; grain < own.end; ++grain)
    all.push_back(local_grain(tensor, layouts, grains, mesh, rank, static_cast<int>(grain)));
  return all;
}

SHARDLIB_BODY std::size_t checked_grain(TensorInfo const& tensor, Index grain, std::size_t count) {
  if (grain >= 0 && static_cast<std::size_t>(grain) < count) return static_cast<std::size_t>(grain);
  throw UsageError("this rank has no grain ", grain, " of ", quote(tensor.name),
                   ". Count its own grains, from 0 to ", count - 1, '.');
}

SHARDLIB_BODY std::string describe_layouts(std::span<AxisLayout const> layouts) {
  std::string text;
  for (AxisLayout const& layout : layouts) {
    if (auto const* const split = std::get_if<Split>(&layout)) {
      text += concat(" split on dimension ", split->dim, " in ", split->groups, " groups");
      for (Segment const& segment : split->segments)
        text += concat(' ', segment.size, '/', segment.block, segment.repeats ? " repeated" : "");
    } else if (auto const* const at = std::get_if<At>(&layout)) {
      text += concat(" at stage ", at->stage);
    } else {
      text += std::holds_alternative<Replicated>(layout) ? " replicated" : " partial gradient";
    }
    text += " along " + quote(axis_of(layout));
  }
  return text;
}

}  // namespace detail
}  // namespace shardlib
