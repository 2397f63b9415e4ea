#pragma once

#include <shardlib/fsdp/module_tree.hpp>
#include <shardlib/fsdp/wrap.hpp>

#include <algorithm>
#include <map>

namespace shardlib {

namespace detail {

SHARDLIB_BODY std::vector<UnitSpec> units_of_modules(
    ModelInfo const& model, std::vector<std::string_view> const& prefixes) {
  std::vector<UnitSpec> units;
  std::map<std::string_view, std::size_t> by_prefix;
  for (std::string_view const prefix : prefixes) {
    if (by_prefix.emplace(prefix, units.size()).second) units.push_back({std::string{prefix}, {}});
  }
  // The units around a name, from the outermost in.
  auto const enclosing = [&](std::string_view name) {
    std::vector<std::size_t> found;
    for (std::size_t end = 1; end <= name.size(); ++end) {
      if (end < name.size() && name[end] != '.') continue;
      auto const unit = by_prefix.find(name.substr(0, end));
      if (unit != by_prefix.end()) found.push_back(unit->second);
    }
    return found;
  };
  std::vector<bool> used(units.size());
  for (std::size_t index = 0; index < model.tensors().size(); ++index) {
    TensorInfo const& tensor = model.tensors()[index];
    auto common = enclosing(tensor.name);
    for (std::size_t const unit : common) used[unit] = true;
    for (std::string const& alias : tensor.aliases) {
      auto const other = enclosing(alias);
      for (std::size_t const unit : other) used[unit] = true;
      common.erase(std::ranges::mismatch(common, other).in1, common.end());
    }
    if (!common.empty()) units[common.back()].tensors.push_back({index});
  }
  for (std::size_t unit = 0; unit < units.size(); ++unit) {
    if (!used[unit]) {
      throw UsageError("the mark ", quote(units[unit].name),
                       " matches no tensor. A mark is the "
                       "start of some names, up to but not including a dot.");
    }
    units[unit].depth = static_cast<int>(enclosing(units[unit].name).size()) - 1;
  }
  return units;
}

}  // namespace detail

namespace wrap {

SHARDLIB_BODY std::vector<UnitSpec> ByKind::units(ModelInfo const& model) const {
  std::vector<std::string_view> prefixes;
  for (ModelInfo::Mark const& mark : model.marks()) {
    if (std::ranges::count(kinds_, mark.kind) > 0) prefixes.emplace_back(mark.prefix);
  }
  if (prefixes.empty()) {
    throw UsageError("no module is of kind ", detail::quote(detail::join(kinds_, "' or '")),
                     ". Call Model::mark for each one, or use wrap::None.");
  }
  return detail::units_of_modules(model, prefixes);
}

SHARDLIB_BODY std::vector<UnitSpec> BySize::units(ModelInfo const& model) const {
  if (min_elements < 1) throw UsageError("min_elements is ", min_elements, ". Use 1 or more.");
  detail::ModuleTree const tree{model};
  std::vector<std::string_view> prefixes;
  for (std::size_t const child : tree.root().children) choose(tree, child, prefixes);
  return detail::units_of_modules(model, prefixes);
}

SHARDLIB_BODY Index BySize::choose(detail::ModuleTree const& tree, std::size_t index,
                                   std::vector<std::string_view>& prefixes) const {
  detail::ModuleTree::Module const& module = tree[index];
  if (module.is_any_of(leaves) || module.elements < min_elements) return module.elements;
  auto const position = std::ssize(prefixes);
  Index left = module.own_elements;
  for (std::size_t const child : module.children) left += choose(tree, child, prefixes);
  bool const may_wrap = only.empty() ? !module.is_any_of(containers) && !tree.is_list(module)
                                     : module.is_any_of(only);
  if (!may_wrap || left < min_elements) return left;
  prefixes.insert(prefixes.begin() + position, module.prefix);
  return 0;
}

SHARDLIB_BODY std::vector<UnitSpec> ByName::units(ModelInfo const& model) const {
  return detail::units_of_modules(model, {prefixes.begin(), prefixes.end()});
}

SHARDLIB_BODY std::vector<UnitSpec> Explicit::units(ModelInfo const& /*model*/) const {
  return list;
}

}  // namespace wrap

}  // namespace shardlib
