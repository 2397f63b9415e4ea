#pragma once

#include <shardlib/core/callback.hpp>
#include <shardlib/tensor/model.hpp>

#include <concepts>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace shardlib {

/// Tensors that are gathered and reduced together.
struct UnitSpec {
  /// The name serves `unit(name)` and errors. No two units share one, and "root" is taken.
  std::string name;
  /// The order is free. A tensor is in at most one unit, and is listed once even if it is tied.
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

/// Runs a wrap policy.
using UnitLister = Callback<std::vector<UnitSpec>()>;

}  // namespace detail

/// Models of `WrapPolicy`. None of them communicates.
namespace wrap {

/// The whole model is one unit.
struct None {
  /// Lists no unit, which leaves every tensor to the root.
  [[nodiscard]] std::vector<UnitSpec> units(ModelInfo const& /*model*/) const { return {}; }
};

/// A unit for each module that is marked with one of these kinds.
class ByKind {
 public:
  /// The kinds are spelt as `Model::mark` was given them, in the same letter case.
  /// @{
  ByKind(std::initializer_list<std::string> kinds) : kinds_{kinds} {}
  explicit ByKind(std::vector<std::string> kinds) : kinds_{std::move(kinds)} {}
  /// @}

  /// Units come in the order of the marks. A tensor that is tied across units goes to the one
  /// around them.
  /// @throws UsageError if no module is of any of the kinds, which would leave one huge unit.
  [[nodiscard]] std::vector<UnitSpec> units(ModelInfo const& model) const;

 private:
  std::vector<std::string> kinds_;
};

/// PyTorch's size policy. Every start of a name, up to a dot, is a module. From the inside out, one
/// becomes a unit if it has `min_elements` or more that no unit inside it has taken.
struct BySize {
  /// It counts whole tensors, and not one rank's share. The default is PyTorch's.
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
  [[nodiscard]] std::vector<UnitSpec> units(ModelInfo const& model) const;
};

/// A unit for each of these modules, given in the order in which their forward passes start.
struct ByName {
  /// Starts of tensors' names, up to but not including a dot. They need no marks, and may nest.
  std::vector<std::string> prefixes;

  /// A tensor goes to the innermost unit that holds all of its names.
  /// @throws UsageError if a prefix matches no tensor.
  [[nodiscard]] std::vector<UnitSpec> units(ModelInfo const& model) const;
};

/// The units as given.
struct Explicit {
  /// The units but for the root, in the order in which their forward passes start.
  std::vector<UnitSpec> list;
  /// A copy of `list`, which `FullySharded` checks.
  [[nodiscard]] std::vector<UnitSpec> units(ModelInfo const& /*model*/) const { return list; }
};

}  // namespace wrap
}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/fsdp/wrap.ipp>
#endif
