#pragma once

#include <shardlib/checkpoint/tensor_files.hpp>

#include <map>
#include <optional>
#include <set>
#include <string>

namespace shardlib::detail {

/// The `state` and `param_groups` of PyTorch's AdamW, as `get_state_dict` gives them.
class SavedAdamW {
 public:
  /// `prefix` comes before those two keys.
  /// @throws FileError if the files have no such state.
  SavedAdamW(TensorFiles const& files, std::string prefix);

  /// The parameter's name, if `stored` is a first moment that the files have.
  [[nodiscard]] std::optional<std::string> parameter_of(std::string const& stored) const;
  [[nodiscard]] Index steps_of(std::string const& parameter) const;

  /// Throws unless our AdamW, with these settings, would update the parameter as PyTorch's did.
  void require_same_updates(std::string const& parameter,
                            std::map<std::string_view, double> const& ours,
                            std::set<std::string, std::less<>> const& may_differ) const;

 private:
  [[nodiscard]] std::string_view text(std::string const& name) const;
  /// PyTorch keeps a number as it is or in a tensor, by its release and its options.
  [[nodiscard]] double number(std::string const& name) const;

  TensorFiles const* files_;
  std::string prefix_;
  std::string subject_;
  /// What comes before the settings of each parameter that a group lists.
  std::map<std::string, std::string> groups_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/steps/saved_adamw.ipp>
#endif
