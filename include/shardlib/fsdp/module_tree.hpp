#pragma once

#include <shardlib/tensor/model.hpp>

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace shardlib::detail {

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

    [[nodiscard]] bool is_any_of(std::vector<std::string> const& wanted) const;
  };

  explicit ModuleTree(ModelInfo const& model);

  [[nodiscard]] Module const& root() const { return modules_.front(); }
  Module const& operator[](std::size_t index) const { return modules_[index]; }

  /// Whether it is unmarked, and only numbers its children, as "h" does "h.0" and "h.1".
  [[nodiscard]] bool is_list(Module const& module) const;

 private:
  /// The modules around a name, from the root in. It adds those that are new.
  std::vector<std::size_t> path_to(std::string_view name);

  std::vector<Module> modules_;
  std::map<std::string_view, std::size_t> by_prefix_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/fsdp/module_tree.ipp>
#endif
