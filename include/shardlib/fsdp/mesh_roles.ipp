#pragma once

#include <shardlib/fsdp/mesh_roles.hpp>

#include <algorithm>
#include <set>
#include <utility>

namespace shardlib::detail {

/// Returns the name of the data axis that experts are split along, if any are.
inline std::string find_experts(ModelInfo const& model, ShardingOptions const& options,
                                std::span<std::string const> data_axes) {
  std::string found;
  for (std::size_t index = 0; index < model.tensors().size(); ++index) {
    TensorInfo const& tensor = model.tensors()[index];
    for (AxisLayout const& layout : model.layouts_of({index})) {
      std::string const& axis = axis_of(layout);
      if (std::ranges::count(data_axes, axis) == 0) continue;
      auto const refuse = [&](auto const&... words) {
        throw UsageError("cannot place ", quote(tensor.name), " on the axis ", quote(axis),
                         ": it is a data axis, ", words...);
      };
      auto const* const split = std::get_if<Split>(&layout);
      if (split == nullptr || split->dim != 0 || !split->segments.empty() || split->groups != 1 ||
          axis == model.grain_axis()) {
        refuse(
            "which can only share out experts that are stacked on dimension 0. Place the tensor "
            "on another, or change data_axes.");
      }
      if (!found.empty() && found != axis)
        refuse("and so is ", quote(found), ", which has experts already. Use one for all.");
      if (!options.gives_sums && model.role_of({index}) == TensorRole::trained) {
        refuse(
            "so the tensor is a stack of experts, whose gradients mix micro-batches. Give sums "
            "over tokens and set gives_sums, or else change data_axes.");
      }
      found = axis;
    }
  }
  return found;
}

inline void require_stages(ModelInfo const& model, int places) {
  std::string const axis = quote(model.stage_axis());
  if (model.stages() < places) {
    throw UsageError("the axis ", axis, " has ", places, " ranks, but the model's last stage is ",
                     model.stages() - 1, ". Give each rank a stage, counted from 0.");
  }
  for (std::size_t index = 0; index < model.tensors().size(); ++index) {
    std::string const& name = model.tensors()[index].name;
    std::span<AxisLayout const> const layouts = model.layouts_of({index});
    TensorRole const role = model.role_of({index});
    std::size_t const stages = stages_of(layouts).size();
    if (stages == 0 && (role != TensorRole::frozen ||
                        std::ranges::count(layouts, model.stage_axis(), axis_of) > 0)) {
      throw UsageError(quote(name), " has no stage on the pipeline ", axis,
                       ". Place it there with At, once for each stage that uses it.");
    }
    if (stages > 1 && role == TensorRole::averaged_buffer)
      throw UsageError(quote(name), " is averaged, and has several stages. Give each its own.");
    if (stages > 2 && role == TensorRole::trained && model.grains() > 0) {
      throw UsageError(quote(name), " is at ", stages,
                       " stages, whose gradients would be added in an order that depends on the "
                       "mesh. Use it at two, or do without grains.");
    }
  }
}

/// Checks each tensor's layouts on the mesh, and returns the axes that they name.
inline std::set<std::string> axes_in_use(ModelInfo const& model, MeshShape const& mesh,
                                         std::span<std::string const> data_axes) {
  std::set<std::string> used;
  for (std::size_t index = 0; index < model.tensors().size(); ++index) {
    TensorId const id{index};
    if (!model.layouts_of(id).empty()) static_cast<void>(model.local(id, mesh, 0));
    for (AxisLayout const& layout : model.layouts_of(id)) {
      std::string const& axis = *used.insert(axis_of(layout)).first;
      if (model.grains() == 0 || !std::holds_alternative<Split>(layout) || !mesh.has(axis) ||
          axis == model.grain_axis() || std::ranges::count(data_axes, axis) > 0)
        continue;
      throw UsageError(quote(model[id].name), " is split along ", quote(axis),
                       ", but the model has its grains along ", quote(model.grain_axis()),
                       ". Split it along that, or if these are experts add the axis to data_axes.");
    }
  }
  return used;
}

SHARDLIB_BODY void require_axes(ModelInfo const& model, TensorId tensor, MeshShape const& mesh,
                                Lineage const& ranks) {
  for (AxisLayout const& layout : model.layouts_of(tensor)) {
    if (ranks.job_size() == 1 || mesh.has(axis_of(layout))) continue;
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
  if (data_axes.empty()) data_axes = {"data", "expert"};
  auto const line = [&](std::string const& name) {
    if (name.empty() || !mesh.has(name)) return Line{};
    return Line{name, mesh.size(name), mesh.coordinate(rank, mesh.index_of(name))};
  };
  std::set<std::string> const used = axes_in_use(declared, mesh, data_axes);
  experts = line(find_experts(declared, options, data_axes));
  pipeline = line(declared.stage_axis());
  if (!declared.stage_axis().empty()) require_stages(declared, pipeline.size);
  for (MeshAxis const& axis : mesh.axes) {
    if (axis.name == pipeline.name) continue;
    bool const is_data = std::ranges::count(data_axes, axis.name) > 0;
    if (!is_data && axis.size > 1 && !used.contains(axis.name)) {
      throw UsageError(
          "no tensor is placed on the axis ", quote(axis.name),
          ", and it is not one of data_axes. Add it to those if its ranks see "
          "different micro-batches, or else place a tensor on it, if only as Replicated.");
    }
    (is_data ? data : model).axes.push_back(axis);
  }
  // An expert's holders fold the gradients of one source after another. That is the order of the
  // micro-batches only if the ranks of each source have consecutive ones.
  if (declared.grains() > 0 && !experts.name.empty()) {
    auto const axis = std::ranges::find(data.axes, experts.name, &MeshAxis::name);
    std::rotate(data.axes.begin(), axis, axis + 1);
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
  auto const [axes, own] = grid(false);
  MeshShape placed = axes;
  std::erase_if(placed.axes, [&](MeshAxis const& axis) { return axis.name == experts.name; });
  std::vector<int> ranks(static_cast<std::size_t>(data.size()));
  for (int rank = 0; rank < mesh.size(); ++rank) {
    if (place_in(placed, rank) == own) ranks[static_cast<std::size_t>(place_in(data, rank))] = rank;
  }
  return ranks;
}

SHARDLIB_BODY int MeshRoles::expert_place_of(int place) const {
  return experts.size == 1 ? 0 : data.coordinate(place, data.index_of(experts.name));
}

SHARDLIB_BODY std::pair<MeshShape, int> MeshRoles::grid(bool of_experts) const {
  MeshShape axes = model;
  if (!pipeline.name.empty()) axes.axes.insert(axes.axes.begin(), {pipeline.name, pipeline.size});
  if (!experts.name.empty()) axes.axes.push_back({experts.name, of_experts ? experts.size : 1});
  int const place = pipeline.place * model.size() + model_place;
  return {std::move(axes), of_experts ? place * experts.size + experts.place : place};
}

SHARDLIB_BODY std::string MeshRoles::describe() const {
  std::string text;
  for (MeshAxis const& axis : mesh.axes) {
    text += concat(data.has(axis.name)          ? "data"
                   : axis.name == pipeline.name ? "pipeline"
                                                : "model",
                   " axis ", quote(axis.name), " of ", axis.size, '\n');
  }
  return text;
}

}  // namespace shardlib::detail
