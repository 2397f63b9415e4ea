#pragma once

#include <shardlib/tensor/model.hpp>

#include <algorithm>

namespace shardlib {

SHARDLIB_BODY TensorId ModelInfo::tie(std::string alias, TensorId tensor) {
  TensorInfo& info = tensors_[checked(tensor)];
  claim(alias, tensor);
  info.aliases.push_back(std::move(alias));
  return tensor;
}

SHARDLIB_BODY void ModelInfo::freeze(TensorId tensor) {
  if (is_buffer(tensor)) {
    throw UsageError(detail::quote((*this)[tensor].name), " is a buffer, which is never trained.");
  }
  declarations_[tensor.index].role = TensorRole::frozen;
}

SHARDLIB_BODY void ModelInfo::place_all(std::span<TensorId const> tensors,
                                        AxisLayout const& layout) {
  auto const* const at = std::get_if<At>(&layout);
  if (at != nullptr && !stage_axis_.empty() && at->axis != stage_axis_) {
    throw UsageError("the model has stages along ", detail::quote(stage_axis_), " and now along ",
                     detail::quote(at->axis), ". Use one axis for the pipeline.");
  }
  for (TensorId const tensor : tensors) {
    TensorInfo const& info = (*this)[tensor];
    if (is_buffer(tensor) && std::holds_alternative<Split>(layout)) {
      throw UsageError("cannot split ", detail::quote(info.name), " along the axis ",
                       detail::quote(axis_of(layout)),
                       ": a buffer is whole on every rank. Leave it so, or use `add_frozen`.");
    }
    detail::check_layout(info, layouts_of(tensor), layout);
    detail::check_grains(info, layout, grains_);
  }
  for (TensorId const tensor : tensors) declarations_[tensor.index].layouts.push_back(layout);
  if (at == nullptr) return;
  stage_axis_ = at->axis;
  stages_ = std::max(stages_, at->stage + 1);
}

SHARDLIB_BODY void ModelInfo::place(TensorId tensor, AxisLayout const& layout) {
  place_all({&tensor, 1}, layout);
}

SHARDLIB_BODY void ModelInfo::place(std::string_view prefix, AxisLayout const& layout) {
  std::vector<TensorId> inside;
  for (auto named = ids_.lower_bound(prefix);
       named != ids_.end() && named->first.starts_with(prefix); ++named) {
    bool const is_inside = named->first == prefix || named->first[prefix.size()] == '.';
    if (is_inside && std::ranges::count(inside, named->second) == 0)
      inside.push_back(named->second);
  }
  if (inside.empty()) {
    throw UsageError("the model has no tensor under ", detail::quote(prefix),
                     ". Add a module's tensors before you place it.");
  }
  place_all(inside, layout);
}

SHARDLIB_BODY void ModelInfo::cut_into_grains(std::string axis, int count) {
  constexpr int most = 64;
  if (count < 1 || count > most)
    throw UsageError("cannot cut a model into ", count, " grains. Use 1 to ", most, '.');
  detail::Grains grains{std::move(axis), count};
  for (std::size_t index = 0; index < tensors_.size(); ++index) {
    for (AxisLayout const& layout : declarations_[index].layouts)
      detail::check_grains(tensors_[index], layout, grains);
  }
  grains_ = std::move(grains);
}

SHARDLIB_BODY std::span<AxisLayout const> ModelInfo::layouts_of(TensorId tensor) const {
  return declarations_[checked(tensor)].layouts;
}

SHARDLIB_BODY LocalTensor ModelInfo::local(TensorId tensor, MeshShape const& mesh, int rank,
                                           Index grain) const {
  if (std::ranges::any_of(mesh.axes, [](MeshAxis const& axis) { return axis.size < 1; }))
    throw UsageError("an axis of the mesh has no ranks. Give each a size of 1 or more.");
  if (rank < 0 || rank >= mesh.size())
    throw UsageError("the mesh has no rank ", rank, ". Use 0 to ", mesh.size() - 1, '.');
  std::vector<LocalTensor> all =
      detail::local_grains((*this)[tensor], layouts_of(tensor), grains_, mesh, rank);
  return std::move(all[detail::checked_grain((*this)[tensor], grain, all.size())]);
}

SHARDLIB_BODY TensorRole ModelInfo::role_of(TensorId tensor) const {
  return declarations_[checked(tensor)].role;
}

SHARDLIB_BODY std::optional<DType> ModelInfo::own_dtype_of(TensorId tensor) const {
  return declarations_[checked(tensor)].dtype;
}

SHARDLIB_BODY void ModelInfo::make_frozen_values(TensorId tensor, Range range, std::uint64_t seed,
                                                 std::span<std::byte> bytes) const {
  declarations_[checked(tensor)].make_values(RandomKey{seed, (*this)[tensor].name}, range, bytes);
}

SHARDLIB_BODY TensorInfo const& ModelInfo::operator[](TensorId tensor) const {
  return tensors_[checked(tensor)];
}

SHARDLIB_BODY std::size_t ModelInfo::checked(TensorId tensor) const {
  if (tensor.index < tensors_.size()) return tensor.index;
  throw UsageError("this TensorId is not from this model. Use one that its `add` returned.");
}

SHARDLIB_BODY std::optional<TensorId> ModelInfo::find(std::string_view name) const {
  auto const found = ids_.find(name);
  return found == ids_.end() ? std::nullopt : std::optional{found->second};
}

SHARDLIB_BODY TensorId ModelInfo::declare(std::string name, Shape const& shape,
                                          Declaration declaration) {
  if (shape.numel() > Shape::max_elements - numel_) {
    throw ShapeError("with ", detail::quote(name),
                     " the model has more than 2^59 elements. Check its shape.");
  }
  TensorId const id{tensors_.size()};
  claim(name, id);
  tensors_.push_back({std::move(name), shape});
  declarations_.push_back(std::move(declaration));
  numel_ += shape.numel();
  return id;
}

SHARDLIB_BODY void ModelInfo::claim(std::string const& name, TensorId tensor) {
  if (name.empty()) throw UsageError("a tensor's name is empty. Give it one.");
  if (!ids_.emplace(name, tensor).second) {
    throw UsageError("the model already has a tensor called ", detail::quote(name),
                     ". Give each its own name, and use `tie` for a shared one.");
  }
}

SHARDLIB_BODY void ModelInfo::mark(std::string prefix, std::string kind) {
  marks_.push_back({std::move(prefix), std::move(kind)});
}

}  // namespace shardlib
