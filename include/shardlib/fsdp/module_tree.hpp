#pragma once

#include <shardlib/tensor/model.hpp>

#include <algorithm>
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
    /// Of parameters that are in no child. A tied one counts where all of its names meet.
    Index own_elements = 0;
    /// With the children's.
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

}  // namespace shardlib::detail
