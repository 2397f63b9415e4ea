#pragma once

#include <shardlib/fsdp/unit_layout.hpp>

#include <utility>

namespace shardlib::detail {

SHARDLIB_BODY TensorNames names_of(ModelInfo const& model) {
  std::vector<std::string> names;
  for (TensorInfo const& tensor : model.tensors()) names.push_back(tensor.name);
  return std::make_shared<std::vector<std::string> const>(std::move(names));
}

SHARDLIB_BODY UnitSpec whole_model(ModelInfo const& model, std::string name) {
  UnitSpec all{std::move(name), {}};
  for (std::size_t index = 0; index < model.tensors().size(); ++index)
    all.tensors.push_back({index});
  return all;
}

SHARDLIB_BODY FlatLayout layout_of_kind(ModelInfo const& model, UnitSpec unit,
                                        Cutting const& cutting, TensorRole role, bool is_typed) {
  std::erase_if(unit.tensors, [&](TensorId id) {
    bool const is_expert = split_along(model.layouts_of(id), cutting.expert_axis) != nullptr;
    return model.role_of(id) != role || model.own_dtype_of(id).has_value() != is_typed ||
           is_expert != cutting.is_for_experts;
  });
  if (cutting.is_for_experts) unit.name += "[experts]";  // a dot would make it a module's name
  if (role == TensorRole::frozen) unit.name += is_typed ? ".typed" : ".frozen";
  return {model, std::move(unit), cutting.slices, cutting.grid, cutting.place};
}

SHARDLIB_BODY std::string describe_tensors(FlatLayout const& layout, TensorRole role) {
  std::string text;
  for (FlatLayout::Entry const& entry : layout.entries()) {
    text += concat(role == TensorRole::trained ? "tensor" : to_string(role), ' ',
                   quote(entry.info.name), ' ', entry.info.shape);
    if (auto const dtype = entry.own_dtype) text += concat(" of ", *dtype);
    for (std::string const& alias : entry.info.aliases) text += " tied to " + quote(alias);
    text += describe_layouts(entry.layouts) + '\n';
  }
  return text;
}

SHARDLIB_BODY UnitLayout::UnitLayout(ModelInfo const& model, UnitSpec const& unit,
                                     Cutting const& cutting, DType param, TensorNames all_names)
    : param_dtype{param},
      trained{layout_of_kind(model, unit, cutting, TensorRole::trained)},
      frozen{layout_of_kind(model, unit, cutting, TensorRole::frozen)},
      typed{layout_of_kind(model, unit, cutting, TensorRole::frozen, true)},
      names{std::move(all_names)} {}

SHARDLIB_BODY Index UnitLayout::gathered_size() const {
  return trained.size() + frozen.size() + typed.size() / static_cast<Index>(size_of(param_dtype));
}

SHARDLIB_BODY Gathered UnitLayout::split(void const* memory) const {
  return {memory, advance(memory, trained.size(), param_dtype),
          advance(memory, trained.size() + frozen.size(), param_dtype)};
}

SHARDLIB_BODY std::string UnitLayout::describe() const {
  return describe_tensors(typed, TensorRole::frozen) +
         describe_tensors(frozen, TensorRole::frozen) +
         describe_tensors(trained, TensorRole::trained);
}

SHARDLIB_BODY FlatLayout::Entry const& UnitLayout::trained_entry(TensorId id) const {
  if (FlatLayout::Entry const* const entry = trained.find(id)) return *entry;
  if (id.index >= names->size())
    throw UsageError("this TensorId is not from this model. Use one that its `add` returned.");
  std::string const tensor = quote((*names)[id.index]);
  if (frozen.find(id) != nullptr || typed.find(id) != nullptr) {
    throw UsageError(tensor,
                     " is frozen, so it has no gradient and no master. Pass over the tensors for "
                     "which `gradients.has(id)` is false.");
  }
  throw UsageError(tensor, " is not in unit ", quote(name()),
                   ". Acquire the unit that `unit_of` names; a tensor that is tied across units is "
                   "in the one around them, and a buffer comes from `buffer`.");
}

SHARDLIB_BODY FlatLayout::Entry const* UnitLayout::find(TensorId id) const {
  for (FlatLayout const* const layout : {&trained, &frozen, &typed}) {
    if (FlatLayout::Entry const* const entry = layout->find(id)) return entry;
  }
  return nullptr;
}

}  // namespace shardlib::detail
