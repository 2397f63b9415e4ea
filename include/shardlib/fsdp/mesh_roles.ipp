#pragma once

#include <shardlib/fsdp/mesh_roles.hpp>

#include <algorithm>
#include <set>
#include <utility>

namespace shardlib::detail {

/// Checks each tensor's layouts on the mesh, and returns the axes that they name.
inline std::set<std::string> axes_in_use(ModelInfo const& model, MeshShape const& mesh,
                                         std::span<std::string const> data_axes) {
  std::set<std::string> used;
  for (std::size_t index = 0; index < model.tensors().size(); ++index) {
    TensorId const id{index};
    if (!model.layouts_of(id).empty()) static_cast<void>(model.local(id, mesh, 0));
    for (AxisLayout const& layout : model.layouts_of(id)) {
      std::string const& axis = axis_of(layout);
      used.insert(axis);
      if (std::ranges::count(data_axes, axis) == 0) continue;
      throw UsageError("cannot place ", quote(model[id].name), " on the axis ", quote(axis),
                       ": it is a data axis, over which every tensor is sharded anyway. Place the "
                       "tensor on another, or change data_axes.");
    }
  }
  return used;
}

SHARDLIB_BODY void require_axes(ModelInfo const& model, TensorId tensor, MeshShape const& mesh,
                                Lineage const& ranks) {
  for (AxisLayout const& layout : model.layouts_of(tensor)) {
    if (ranks.job_size() == 1 ||
        std::ranges::count(mesh.axes, axis_of(layout), &MeshAxis::name) > 0)
      continue;
    throw UsageError(quote(model[tensor].name), " is placed on the axis ", quote(axis_of(layout)),
                     ", but its ranks have no such axis. Give FullySharded a Mesh that has it, if "
                     "only of size 1.");
  }
}

SHARDLIB_BODY MeshRoles::MeshRoles(MeshShape whole, int rank, ModelInfo const& declared,
                                   ShardingOptions const& options)
    : mesh{std::move(whole)} {
  std::vector<std::string> data_axes = options.data_axes;
  for (std::size_t next = 0; std::string const& axis : data_axes) {
    std::size_t const index = mesh.index_of(axis);
    if (index < std::exchange(next, index + 1))
      throw UsageError(
          "data_axes has ", quote(axis),
          " twice or out of turn. List them in the order of the mesh: ", mesh.describe(), '.');
  }
  if (data_axes.empty()) data_axes = {"data"};
  std::set<std::string> const used = axes_in_use(declared, mesh, data_axes);
  for (MeshAxis const& axis : mesh.axes) {
    bool const is_data = std::ranges::count(data_axes, axis.name) > 0;
    if (!is_data && axis.size > 1 && !used.contains(axis.name)) {
      throw UsageError(
          "no tensor is placed on the axis ", quote(axis.name),
          ", and it is not one of data_axes. Add it to those if its ranks see "
          "different micro-batches, or else place a tensor on it, if only as Replicated.");
    }
    (is_data ? data : model).axes.push_back(axis);
  }
  data_place = place_in(data, rank);
  model_place = place_in(model, rank);
}

SHARDLIB_BODY int MeshRoles::place_in(MeshShape const& part, int rank) const {
  int place = 0;
  for (MeshAxis const& axis : part.axes)
    place = place * axis.size + mesh.coordinate(rank, mesh.index_of(axis.name));
  return place;
}

SHARDLIB_BODY std::vector<int> MeshRoles::data_ranks() const {
  std::vector<int> ranks;
  for (int place = 0; place < mesh.size(); ++place) {
    if (place_in(model, mesh.rank_at(place)) == model_place) ranks.push_back(mesh.rank_at(place));
  }
  return ranks;
}

SHARDLIB_BODY std::string MeshRoles::describe() const {
  std::string text;
  for (MeshAxis const& axis : mesh.axes) {
    bool const is_data = std::ranges::count(data.axes, axis.name, &MeshAxis::name) > 0;
    text += concat(is_data ? "data" : "model", " axis ", quote(axis.name), " of ", axis.size, '\n');
  }
  return text;
}

}  // namespace shardlib::detail
