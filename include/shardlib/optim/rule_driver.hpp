#pragma once

#include <shardlib/kernels/rule.hpp>
#include <shardlib/optim/host_rates.hpp>
#include <shardlib/optim/report.hpp>

#include <span>
#include <string>

// What the dense, row and matrix optimizers all do with a rule: check it, and plan each update.

namespace shardlib::detail {

/// Checks a rule's settings for one parameter group, and returns text that differs if they do.
template <class Rule>
std::string describe_rule(void const* address, double weight_decay) {
  Rule const& rule = *static_cast<Rule const*>(address);
  if constexpr (requires { rule.validate(weight_decay); }) rule.validate(weight_decay);
  if constexpr (requires { rule.describe(); }) {
    return rule.describe();
  } else {
    // The rule's bytes may have padding, so its settings are compared by their effect.
    ScalarPack weight{1};
    ScalarPack path{0};
    ScalarPack state[state_slots<Rule>]{};
    for (Index update = 1; update <= 256; ++update) {
      ScalarPack const gradient{static_cast<float>(update * update * 37 % 101 - 50) / 32};
      Rule::advance(weight, gradient, state, rule.coefficients({0.01, weight_decay, update}));
      path = path + weight;
    }
    std::string text = concat("with settings that give ", path.sum());
    for (ScalarPack const& each : state) text += concat(' ', each.sum());
    return text;
  }
}

/// A borrowed rule without its type, for the set-up of an optimizer.
struct RuleInfo {
  template <OptimizerRule Rule>
  explicit RuleInfo(Rule const& rule)
      : name{Rule::name},
        state_names{Rule::element_state},
        address{&rule},
        describe{describe_rule<Rule>} {
    if constexpr (requires { rule.uses_state(); }) uses_state = rule.uses_state();
    if constexpr (requires { Rule::ignores_update; }) uses_update = !Rule::ignores_update;
  }

  char const* name;
  std::span<char const* const> state_names;
  bool uses_state = true;
  bool uses_update = true;
  void const* address;
  std::string (*describe)(void const* rule, double weight_decay);
};

/// What decides one tensor's update, besides the rule.
struct TensorToPlan {
  /// An index into the groups' rates.
  Index group;
  /// The tensor's `Parameter::is_used`.
  std::uint8_t const* is_used;
};

/// All that an update's plans follow from. The arrays are in the placement's memory.
struct Planning {
  StepReport const* report;
  GroupRates const* rates;
  TensorToPlan const* tensors;
  /// Each tensor's own count of updates, or null if they share the optimizer's.
  Index* counts;
  Index tensor_count;
};

template <class Rule>
struct PlanUpdates {
  Rule rule;
  Planning from;
  UpdatePlan<typename Rule::Coefficients>* plans;

  SHARDLIB_HOST_DEVICE void operator()(Index i) const {
    TensorToPlan const tensor = from.tensors[i];
    plans[i].skip = from.report->skipped || (tensor.is_used != nullptr && *tensor.is_used == 0);
    if (plans[i].skip) return;
    GroupRates const rates = from.rates[tensor.group];
    Index const update = from.counts == nullptr ? from.report->updates : ++from.counts[i];
    plans[i] = {false, gradient_factor(*from.report),
                rule.coefficients({rates.lr, rates.weight_decay, update}), from.report->updates};
  }
};

}  // namespace shardlib::detail
