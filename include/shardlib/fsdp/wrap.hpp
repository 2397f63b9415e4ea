#pragma once

#include <shardlib/fsdp/module_tree.hpp>

#include <algorithm>
#include <concepts>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace shardlib {

/// Tensors that are gathered and reduced together.
struct UnitSpec {
  /// For `unit(name)` and for errors. No two units share one, and "root" is taken.
  std::string name;
  /// In any order. A tensor is in at most one unit, and is listed once even if it is tied.
  std::vector<TensorId> tensors;
  /// How many other units are live around this one, not counting the root.
  int depth = 0;
};

/// Cuts a model into units, in the order in which their forward passes start. The tensors that it
/// leaves out form the root unit.
template <class W>
concept WrapPolicy = requires(W const& policy, ModelInfo const& model) {
  { policy.units(model) } -> std::same_as<std::vector<UnitSpec>>;
};

namespace detail {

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

/// Models of `WrapPolicy`. None of them communicates.
namespace wrap {

/// The whole model is one unit.
struct None {
  /// Empty, which leaves every tensor to the root.
  [[nodiscard]] std::vector<UnitSpec> units(ModelInfo const& /*model*/) const { return {}; }
};

/// A unit for each module that is marked with one of these kinds.
class ByKind {
 public:
  /// As `Model::mark` was given them, in the same letter case.
  /// @{
  ByKind(std::initializer_list<std::string> kinds) : kinds_{kinds} {}
  explicit ByKind(std::vector<std::string> kinds) : kinds_{std::move(kinds)} {}
  /// @}

  /// In the order of the marks. A tensor that is tied across units goes to the one around them.
  /// @throws UsageError if no module is of any of the kinds, which would leave one huge unit.
  [[nodiscard]] std::vector<UnitSpec> units(ModelInfo const& model) const {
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

 private:
  std::vector<std::string> kinds_;
};

/// PyTorch's size policy. Every start of a name, up to a dot, is a module. From the inside out, one
/// becomes a unit if it has `min_elements` or more that no unit inside it has taken.
struct BySize {
  /// Of whole tensors, not of one rank's share. The default is PyTorch's.
  Index min_elements = 100'000'000;
  /// Kinds that are never a unit, though their children may be. An unmarked module whose children
  /// are all numbers is such a list too.
  std::vector<std::string> containers{"ModuleList", "ModuleDict"};
  /// Kinds that stay whole, in the unit around them.
  std::vector<std::string> leaves{"MultiheadAttention"};
  /// If there are any, only modules of these kinds can be units.
  std::vector<std::string> only{};

  /// Outer units come before those inside them.
  /// @throws UsageError if `min_elements` is below 1.
  [[nodiscard]] std::vector<UnitSpec> units(ModelInfo const& model) const {
    if (min_elements < 1) throw UsageError("min_elements is ", min_elements, ". Use 1 or more.");
    detail::ModuleTree const tree{model};
    std::vector<std::string_view> prefixes;
    for (std::size_t const child : tree.root().children) choose(tree, child, prefixes);
    return detail::units_of_modules(model, prefixes);
  }

 private:
  /// Lists the units in a module, outer ones first, and returns the elements that they leave.

  Index choose(detail::ModuleTree const& tree, std::size_t index,
               std::vector<std::string_view>& prefixes) const {
    detail::ModuleTree::Module const& module = tree[index];
    if (module.is_any_of(leaves) || module.elements < min_elements) return module.elements;
    auto const place = std::ssize(prefixes);
    Index left = module.own_elements;
    for (std::size_t const child : module.children) left += choose(tree, child, prefixes);
    bool const may_wrap = only.empty() ? !module.is_any_of(containers) && !tree.is_list(module)
                                       : module.is_any_of(only);
    if (!may_wrap || left < min_elements) return left;
    prefixes.insert(prefixes.begin() + place, module.prefix);
    return 0;
  }
};

/// A unit for each of these modules, given in the order in which their forward passes start.
struct ByName {
  /// Starts of tensors' names, up to but not including a dot. They need no marks, and may nest.
  std::vector<std::string> prefixes;

  /// A tensor goes to the innermost unit that holds all of its names.
  /// @throws UsageError if a prefix matches no tensor.
  [[nodiscard]] std::vector<UnitSpec> units(ModelInfo const& model) const {
    return detail::units_of_modules(model, {prefixes.begin(), prefixes.end()});
  }
};

/// The units as given.
struct Explicit {
  /// In the order in which their forward passes start, and without the root.
  std::vector<UnitSpec> list;
  /// A copy of `list`, which `FullySharded` checks.
  [[nodiscard]] std::vector<UnitSpec> units(ModelInfo const& /*model*/) const { return list; }
};

}  // namespace wrap
}  // namespace shardlib
