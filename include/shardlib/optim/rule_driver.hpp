#pragma once

#include <shardlib/core/hash.hpp>
#include <shardlib/kernels/rule.hpp>
#include <shardlib/optim/host_rates.hpp>
#include <shardlib/optim/report.hpp>

#include <span>
#include <string>

// What the dense, row and matrix optimizers all do with a rule: check it, and plan each update.

namespace shardlib::detail {

/// What a rule makes of some fixed gradients, as text. The updates are numbered from `first`.
/// @throws UsageError if the rule writes more state than it names.
template <class Rule>
std::string probe_rule(Rule const& rule, double weight_decay, Index first) {
  constexpr int spare = 8;
  constexpr float untouched = 12345;
  ScalarPack weight{1};
  ScalarPack path{0};
  ScalarPack state[state_count<Rule> + spare];
  for (int k = 0; ScalarPack & each : state) each = k++ < state_count<Rule> ? 0 : untouched;
  for (Index i = 0; i < 64; ++i) {
    // Their sizes vary, since a setting may show only beside a small gradient.
    auto const divisor = static_cast<float>(32 << i % 16);
    ScalarPack const gradient{static_cast<float>(i * i * 37 % 101 - 50) / divisor};
    Rule::advance(weight, gradient, state, rule.coefficients({0.01, weight_decay, first + i}));
    path = path + weight;
    for (int k = 0; k < state_count<Rule>; ++k) path = path + state[k];
  }
  for (int k = state_count<Rule>; k < state_count<Rule> + spare; ++k) {
    if (bit_cast<std::uint32_t>(state[k].sum()) == bit_cast<std::uint32_t>(untouched)) continue;
    throw UsageError("the rule ", quote(Rule::name), " writes state[", k,
                     "], but `element_state` has ", state_count<Rule>,
                     " names. Give it one for each.");
  }
  return concat(path.sum());
}

/// Checks a rule's settings for one parameter group, and returns text that differs if they do.
template <class Rule>
std::string describe_rule(void const* address, double weight_decay) {
  Rule rule = *static_cast<Rule const*>(address);
  if constexpr (requires { rule.validate(weight_decay); }) rule.validate(weight_decay);
  std::string text = probe_rule(rule, weight_decay, 1);
  if constexpr (requires { requires Rule::ignores_update; }) {
    if (text != probe_rule(rule, weight_decay, 1000))
      throw UsageError("the rule ", quote(Rule::name),
                       " depends on `update`. Remove its `ignores_update`.");
  }
  if constexpr (requires { rule.describe(); }) {
    return rule.describe();
  } else {
    text = "with settings that give " + text;
#if __has_builtin(__builtin_clear_padding)
    // Not every setting shows in a few updates. Where padding can be left out, the bytes show all.
    __builtin_clear_padding(&rule);
    if (!std::is_empty_v<Rule>)
      text +=
          concat(" and hash to ", hash_text({reinterpret_cast<char const*>(&rule), sizeof(rule)}));
#endif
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
  /// Only the host reads this.
  TensorInfo const* tensor;
  /// The tensor's `Parameter::is_used`.
  std::uint8_t const* is_used = nullptr;
  /// An index into the groups' rates, which `Optimizer::start` finds.
  Index group = 0;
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
