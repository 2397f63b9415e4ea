#pragma once

#include <shardlib/fsdp/module_tree.hpp>

#include <algorithm>

namespace shardlib::detail {

SHARDLIB_BODY bool ModuleTree::Module::is_any_of(std::vector<std::string> const& wanted) const {
  return std::ranges::find_first_of(kinds, wanted) != kinds.end();
}

SHARDLIB_BODY ModuleTree::ModuleTree(ModelInfo const& model) : modules_(1) {
  for (std::size_t index = 0; index < model.tensors().size(); ++index) {
    TensorInfo const& tensor = model.tensors()[index];
    std::vector<std::size_t> path = path_to(tensor.name);
    for (std::string const& alias : tensor.aliases) {
      std::vector<std::size_t> const other = path_to(alias);
      path.erase(std::ranges::mismatch(path, other).in1, path.end());
    }
    if (model.is_buffer({index})) continue;
    modules_[path.back()].own_elements += tensor.shape.numel();
    for (std::size_t const module : path) modules_[module].elements += tensor.shape.numel();
  }
  for (ModelInfo::Mark const& mark : model.marks()) {
    auto const found = by_prefix_.find(mark.prefix);
    if (found != by_prefix_.end()) modules_[found->second].kinds.emplace_back(mark.kind);
  }
}

SHARDLIB_BODY bool ModuleTree::is_list(Module const& module) const {
  auto const is_numbered = [&](std::size_t child) {
    return modules_[child].prefix.find_first_not_of("0123456789", module.prefix.size() + 1) ==
           std::string_view::npos;
  };
  return module.kinds.empty() && !module.children.empty() &&
         std::ranges::all_of(module.children, is_numbered);
}

SHARDLIB_BODY std::vector<std::size_t> ModuleTree::path_to(std::string_view name) {
  std::vector<std::size_t> path{0};
  for (auto dot = name.find('.', 1); dot != std::string_view::npos; dot = name.find('.', dot + 1)) {
    auto const [entry, is_new] = by_prefix_.emplace(name.substr(0, dot), modules_.size());
    if (is_new) {
      modules_[path.back()].children.push_back(entry->second);
      modules_.push_back({entry->first});
    }
    path.push_back(entry->second);
  }
  return path;
}

}  // namespace shardlib::detail
