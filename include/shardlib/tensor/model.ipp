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

SHARDLIB_BODY void ModelInfo::place(TensorId tensor, AxisLayout const& layout) {
  TensorInfo const& info = (*this)[tensor];
  if (is_buffer(tensor) && std::holds_alternative<Split>(layout)) {
    throw UsageError("cannot split ", detail::quote(info.name), " along the axis ",
                     detail::quote(axis_of(layout)),
                     ": a buffer is whole on every rank. Leave it so, or use `add_frozen`.");
  }
  detail::check_layout(info, layouts_of(tensor), layout);
  declarations_[tensor.index].layouts.push_back(layout);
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
  std::size_t placed = 0;
  try {
    for (; placed < inside.size(); ++placed) place(inside[placed], layout);
  } catch (...) {
    while (placed > 0) declarations_[inside[--placed].index].layouts.pop_back();
    throw;
  }
}

SHARDLIB_BODY std::span<AxisLayout const> ModelInfo::layouts_of(TensorId tensor) const {
  return declarations_[checked(tensor)].layouts;
}

SHARDLIB_BODY LocalTensor ModelInfo::local(TensorId tensor, MeshShape const& mesh, int rank) const {
  if (std::ranges::any_of(mesh.axes, [](MeshAxis const& axis) { return axis.size < 1; }))
    throw UsageError("an axis of the mesh has no ranks. Give each a size of 1 or more.");
  if (rank < 0 || rank >= mesh.size())
    throw UsageError("the mesh has no rank ", rank, ". Use 0 to ", mesh.size() - 1, '.');
  return detail::local_tensor((*this)[tensor], layouts_of(tensor), mesh, rank);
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
