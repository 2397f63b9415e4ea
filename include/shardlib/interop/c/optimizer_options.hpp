#pragma once

#include <shardlib/interop/c/patterns.hpp>
#include <shardlib/interop/c/plans.hpp>
#include <shardlib/optim/adamw.hpp>
#include <shardlib/optim/sgd.hpp>
#include <shardlib/optim/sparse_optimizer.hpp>

#include <array>
#include <span>
#include <vector>

namespace shardlib::detail::c {

static_assert(SHARDLIB_DECAY_DECOUPLED == static_cast<int>(rows::Decay::decoupled));

inline ParameterGroup group_of(shardlib_parameter_group const& given,
                               std::span<Shard const> shards) {
  understood(given, "group");
  ParameterGroup group{Patterns{given.patterns, "group.patterns"}.among(shards)};
  if ((given.sets & SHARDLIB_SETS_LR) != 0) group.lr = given.lr;
  if ((given.sets & SHARDLIB_SETS_WEIGHT_DECAY) != 0) group.weight_decay = given.weight_decay;
  bool const is_known = given.sets > 0 && given.sets < 2 * SHARDLIB_SETS_WEIGHT_DECAY;
  if (is_known && (group.lr || given.lr == 0) && (group.weight_decay || given.weight_decay == 0))
    return group;
  throw UsageError(
      "the group ", quote(given.patterns), " has `sets` ", given.sets,
      ". Give it SHARDLIB_SETS_LR, SHARDLIB_SETS_WEIGHT_DECAY or both, for the numbers "
      "that it sets.");
}

/// The caller's groups, and last the one that `decayed_ndim` stands for.
inline std::vector<ParameterGroup> groups_of(shardlib_optimizer_options const& given,
                                             std::span<Shard const> shards) {
  Selector const is_spared = fewer_dimensions_than(given.decayed_ndim);
  std::vector<ParameterGroup> groups;
  for (auto const& each : list_of(given.groups, given.group_count, "options.groups")) {
    ParameterGroup const group = group_of(each, shards);
    if (!group.weight_decay && given.decayed_ndim > 0) {
      auto const in_both = [is_spared, select = group.select](TensorInfo const& tensor) {
        return select(tensor) && is_spared(tensor);
      };
      groups.push_back({.select = in_both, .lr = group.lr, .weight_decay = 0});
    }
    groups.push_back(group);
  }
  groups.push_back({.select = is_spared, .weight_decay = 0});
  return groups;
}

/// Converts to `AdamWOptions` or to `SgdOptions`.
template <class Options>
Options dense_options(shardlib_optimizer_options const& given, std::span<Shard const> shards) {
  Options options;
  options.lr = given.lr;
  options.weight_decay = given.weight_decay;
  options.groups = groups_of(given, shards);
  options.only = optional_selector(given.only, shards);
  options.state_dtype = dtype_named(given.state_dtype);
  bool nesterov = false;
  take(nesterov, given.nesterov);
  if constexpr (std::is_same_v<Options, SgdOptions>) {
    options.momentum = given.momentum;
    options.nesterov = nesterov;
  } else {
    if (nesterov) throw UsageError("AdamW has no `nesterov`. Leave it zero, or use SHARDLIB_SGD.");
    options.beta1 = given.beta1;
    options.beta2 = given.beta2;
    options.eps = given.eps;
  }
  return options;
}

inline SparseOptions sparse_options(shardlib_sparse_options const& given,
                                    std::span<Shard const> shards) {
  SparseOptions options;
  take(options.lr, given.lr);
  take(options.weight_decay, given.weight_decay);
  take(options.in_backward, given.in_backward);
  for (auto const& each : list_of(given.groups, given.group_count, "options.groups"))
    options.groups.push_back(group_of(each, shards));
  options.only = optional_selector(given.only, shards);
  return options;
}

/// Gives a row rule its own options, and refuses those of other rules.
template <class Rule>
Rule configured(Rule rule, shardlib_sparse_options given) {
  if constexpr (requires { rule.eps; }) take(rule.eps, std::exchange(given.eps, 0));
  if constexpr (requires { rule.beta1; }) {
    take(rule.beta1, std::exchange(given.beta1, 0));
    take(rule.beta2, std::exchange(given.beta2, 0));
  }
  if constexpr (requires { rule.decay; })
    rule.decay =
        enumerator(std::exchange(given.decay, 0), rows::Decay::decoupled, "shardlib_decay");
  if (given.eps == 0 && given.beta1 == 0 && given.beta2 == 0 && given.decay == 0) return rule;
  throw UsageError("the rule ", Rule::name, " has no ",
                   given.eps != 0     ? "`eps`"
                   : given.decay != 0 ? "`decay`"
                                      : "betas",
                   ". Leave that zero, or choose another rule.");
}

inline ClipOptions clip_options(shardlib_clip const* clip) {
  constexpr std::array norms{Norm::l2, Norm::l1, Norm::max};
  shardlib_clip const given = or_zeros(clip);
  ClipOptions options{given.max_norm,
                      norms.at(enumerator(given.norm, SHARDLIB_NORM_MAX, "shardlib_norm"))};
  take(options.error_if_nonfinite, given.error_if_nonfinite);
  return options;
}

inline shardlib_step_report c_report(StepReport const& report) {
  return {report.updates,         report.loss,        report.grad_norm,
          report.skipped ? 1 : 0, report.lr,          report.total_weight,
          report.loss_scale,      report.clip_factor, {}};
}

}  // namespace shardlib::detail::c
