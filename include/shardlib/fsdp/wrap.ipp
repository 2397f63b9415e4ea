#pragma once

#include <shardlib/fsdp/wrap.hpp>

#include <algorithm>
#include <map>

namespace shardlib {

namespace detail {

/// The modules that a model's dotted names imply, in the order of their first tensors. It borrows
/// the model's text.
class ModuleTree {
 public:
  struct Module {
    std::string_view prefix{};
    std::vector<std::string_view> kinds{};
    std::vector<std::size_t> children{};
    /// The elements of its parameters that are in no child. A tied one counts where its names meet.
    Index own_elements = 0;
    /// The same count with the children's elements added.
    Index elements = 0;

    [[nodiscard]] bool is_any_of(std::vector<std::string> const& wanted) const {
      return std::ranges::find_first_of(kinds, wanted) != kinds.end();
    }
  };

  explicit ModuleTree(ModelInfo const& model) : modules_(1) {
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

  [[nodiscard]] Module const& root() const { return modules_.front(); }
  Module const& operator[](std::size_t index) const { return modules_[index]; }

  /// Whether it is unmarked, and only numbers its children, as "h" does "h.0" and "h.1".
  [[nodiscard]] bool is_list(Module const& module) const {
    auto const is_numbered = [&](std::size_t child) {
      return modules_[child].prefix.find_first_not_of("0123456789", module.prefix.size() + 1) ==
             std::string_view::npos;
    };
    return module.kinds.empty() && !module.children.empty() &&
           std::ranges::all_of(module.children, is_numbered);
  }

 private:
  /// The modules around a name, from the root in. It adds those that are new.
  std::vector<std::size_t> path_to(std::string_view name) {
    std::vector<std::size_t> path{0};
    for (auto dot = name.find('.', 1); dot != std::string_view::npos;
         dot = name.find('.', dot + 1)) {
      auto const [entry, is_new] = by_prefix_.emplace(name.substr(0, dot), modules_.size());
      if (is_new) {
        modules_[path.back()].children.push_back(entry->second);
        modules_.push_back({entry->first});
      }
      path.push_back(entry->second);
    }
    return path;
  }

  std::vector<Module> modules_;
  std::map<std::string_view, std::size_t> by_prefix_;
};

/// Lists the units in a module, outer ones first, and returns the elements that they leave.
inline Index choose_by_size(wrap::BySize const& policy, ModuleTree const& tree, std::size_t index,
                            std::vector<std::string_view>& prefixes) {
  auto const& [min_elements, containers, leaves, only] = policy;
  ModuleTree::Module const& module = tree[index];
  if (module.is_any_of(leaves) || module.elements < min_elements) return module.elements;
  auto const position = std::ssize(prefixes);
  Index left = module.own_elements;
  for (std::size_t const child : module.children)
    left += choose_by_size(policy, tree, child, prefixes);
  bool const may_wrap = only.empty() ? !module.is_any_of(containers) && !tree.is_list(module)
                                     : module.is_any_of(only);
  if (!may_wrap || left < min_elements) return left;
  prefixes.insert(prefixes.begin() + position, module.prefix);
  return 0;
}

/// Makes a unit of each module. A tensor goes to the innermost one that holds all of its names, so
/// one that is tied across units moves outwards, if need be to the root.
inline std::vector<UnitSpec> units_of_modules(ModelInfo const& model,
                                              std::vector<std::string_view> const& prefixes) {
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
  for (std::size_t const child : tree.root().children)
    detail::choose_by_size(*this, tree, child, prefixes);
  return detail::units_of_modules(model, prefixes);
}

SHARDLIB_BODY std::vector<UnitSpec> ByName::units(ModelInfo const& model) const {
  return detail::units_of_modules(model, {prefixes.begin(), prefixes.end()});
}

}  // namespace wrap

}  // namespace shardlib
