#pragma once

#include <shardlib/checkpoint/tensor_files.hpp>
#include <shardlib/tensor/source_status.hpp>

#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>

namespace shardlib::detail {

/// The `state` and `param_groups` of PyTorch's AdamW, under the parameters' names or numbers.
class SavedAdamW {
 public:
  /// `prefix` comes before those two keys. `names` is `PyTorchRunOptions::parameters`.
  /// @throws FileError if the files have no such state, or if it has numbers with no names.
  SavedAdamW(TensorFiles const& files, std::string prefix, std::span<std::string const> names);

  /// A stored name, with the parameter's name in place of any number.
  [[nodiscard]] std::string named(std::string const& stored) const;
  /// The parameter's name, if `moment` is what `named` makes of a first moment in the files.
  [[nodiscard]] std::optional<std::string> parameter_of(std::string const& moment) const;
  [[nodiscard]] Index steps_of(std::string const& parameter) const;

  /// Throws unless our AdamW would update `tensor`, after so many steps of the run, as PyTorch's
  /// did the parameter.
  void require_same_updates(std::string const& parameter, SourceStatus const& ours,
                            TensorInfo const* tensor, Index steps,
                            std::set<std::string, std::less<>> const& may_differ) const;

 private:
  /// Gives the parameters' keys their names, if they are numbers.
  void name_numbers(std::span<std::string const> keys, std::span<std::string const> names);
  /// What the files call a parameter in `state` and in `params`.
  [[nodiscard]] std::string const& key_of(std::string const& parameter) const;
  void require_same_rate(std::string const& parameter, std::string const& group, double base,
                         SourceStatus const& ours, Index steps) const;
  void require_same(std::string const& parameter, std::string_view setting, double saved,
                    double ours) const;

  [[nodiscard]] std::string_view text(std::string const& name) const;
  /// PyTorch keeps a number as it is or in a tensor, by its release and its options.
  [[nodiscard]] double number(std::string const& name) const;

  TensorFiles const* files_;
  std::string prefix_;
  std::string subject_;
  /// What comes before the settings of each parameter that a group lists, by its key.
  std::map<std::string, std::string> groups_;
  /// The name for each number, and the reverse. Both are empty if the keys are names.
  std::map<std::string, std::string> names_;
  std::map<std::string, std::string> numbers_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/steps/saved_adamw.ipp>
#endif
