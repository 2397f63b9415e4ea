#pragma once

#include <shardlib/checkpoint/load.hpp>

#include <functional>
#include <set>
#include <string>
#include <vector>

namespace shardlib {

/// Where a run that PyTorch saved keeps its state. Every rank gives the same options.
struct PyTorchRunOptions {
  /// What comes before the names of the model's tensors, such as "app.model.".
  std::string model = "model.";
  /// What comes before the optimizer's `state` and `param_groups`.
  std::string optimizer = "optim.";
  /// Those of "lr", "beta1", "beta2", "eps" and "weight_decay" that you mean to change. Any other
  /// that differs from the saved one is an error. "lr" covers the base rate and the schedule.
  std::set<std::string, std::less<>> may_differ{};
  /// Names to pass over on both sides, as the files spell them, but with a parameter's name in
  /// place of its number.
  std::function<bool(std::string const&)> drop{};
  /// For `optimizer.state_dict()`, which numbers the parameters: their names after `model`, in the
  /// order in which that optimizer was given them, group after group. By default they are its
  /// `param_names`, if it saved any.
  std::vector<std::string> parameters{};
};

/// Collective. Fills a model and its `AdamW` from the two dictionaries of PyTorch's
/// `get_state_dict`, or from the `state_dict()` of each, and returns how many steps that run has
/// taken. The optimizer's schedule goes on from there. What the files hold under neither prefix is
/// left to the caller.
/// @throws FileError as a strict `load` does, or if the saved optimizer would take other steps.
/// @throws UsageError unless the state has an `AdamW`, and no other optimizer.
Index resume_from_pytorch(AnyGroup const& group, TensorFiles const& files, State const& state,
                          PyTorchRunOptions const& options = {});

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/pytorch_run.ipp>
#endif
