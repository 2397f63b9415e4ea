#pragma once

#include <shardlib/core/pack.hpp>

#include <array>
#include <concepts>
#include <type_traits>

namespace shardlib {

/// What a rule is told of one update of one tensor.
struct UpdateRates {
  /// The rate of the tensor's group, after the schedule.
  double lr;
  /// The decay of the tensor's group. The rule decides what it means.
  double weight_decay;
  /// The number of this update, from 1. A dense tensor counts its own, since it sits out while it
  /// is frozen or unused. A table has its optimizer's count.
  Index update;
};

/// The arithmetic of an optimizer, written once for scalars, SIMD registers and GPU threads.
/// `DenseOptimizer` runs it on elements, `SparseOptimizer` on rows and `MatrixOptimizer` on
/// matrices.
///
///     name                              the optimizer's name in checkpoints
///     element_state                     an array that names each number that an element keeps
///     coefficients(UpdateRates) const   what one update needs, as a `Coefficients`
///     static advance(Pack& weight, Pack const& gradient, Pack* state, Coefficients const&)
///
/// Mark `advance` `SHARDLIB_INLINE`, and `coefficients` `SHARDLIB_HOST_DEVICE`. A `Pack` is a few
/// floats, with the four operations, `sqrt`, `abs`, `sign`, `min` and `max`. These are optional:
///
///     validate(weight_decay) const      throws for bad settings
///     describe() const                  the settings as text, for ranks to compare
///     uses_state() const                false if these settings need no state after all
///     static bool ignores_update        true if `update` goes unused, so that no counts are saved
template <class R>
concept OptimizerRule = std::is_trivially_copyable_v<R> &&
                        requires(R const& rule, UpdateRates rates, detail::ScalarPack pack) {
                          { R::name } -> std::convertible_to<char const*>;
                          { R::element_state.data() } -> std::convertible_to<char const* const*>;
                          { rule.coefficients(rates) } -> std::same_as<typename R::Coefficients>;
                          R::advance(pack, pack, &pack, rule.coefficients(rates));
                        };

namespace detail {

template <class Rule>
concept HasRowState = requires { Rule::row_state; };

template <class Rule>
concept HasDescent = requires(ScalarPack pack, typename Rule::Coefficients coefficients) {
  Rule::descend(pack, pack, coefficients);
};

template <class Rule>
inline constexpr int state_count = std::tuple_size_v<decltype(Rule::element_state)>;

/// The length of an array for a rule's state, since no array may be empty.
template <class Rule>
inline constexpr int state_slots = state_count<Rule> > 0 ? state_count<Rule> : 1;

template <class Rule>
constexpr bool check_rule() {
  static_assert(
      OptimizerRule<Rule>,
      "shardlib: a rule must be trivially copyable and have `name`, `element_state`, "
      "`Coefficients`, `coefficients(UpdateRates) const` and a static `advance(Pack& "
      "weight, Pack const& gradient, Pack* state, Coefficients const&)`; see rules::AdamW "
      "for a model");
  if constexpr (OptimizerRule<Rule>) {
    using Coefficients = typename Rule::Coefficients;
    static_assert(
        !requires(ScalarPack* state, Coefficients c) {
          Rule::advance(ScalarPack{}, ScalarPack{}, state, c);
        }, "shardlib: `advance` must take its weight as `Pack&`, or it could not change it");
    static_assert(
        !requires(Coefficients c) { Rule::descend(ScalarPack{}, ScalarPack{}, c); },
        "shardlib: `descend` must take its weight as `Pack&`, or it could not change it");
    // An optional member that cannot be called as it should would be passed over in silence.
    static_assert((!requires { &Rule::validate; } || requires(Rule const rule) { rule.validate(0.0); }) &&
                  (!requires { &Rule::describe; } || requires(Rule const rule) { rule.describe(); }) &&
                  (!requires { &Rule::uses_state; } || requires(Rule const rule) { rule.uses_state(); }),
                  "shardlib: a rule's `validate(double weight_decay)`, `describe()` and `uses_state()` must be const");
  }
  return true;
}

/// What a step has decided for one tensor. It is computed on the device.
template <class Coefficients>
struct UpdatePlan {
  bool skip;
  /// Divides by the total weight and the loss scale, and clips.
  float gradient_factor;
  Coefficients coefficients;
  /// The optimizer's count of updates, which keys stochastic rounding.
  Index update = 0;

  [[nodiscard]] SHARDLIB_INLINE std::uint32_t noise() const {
    return static_cast<std::uint32_t>(update);
  }
};

}  // namespace detail

/// A rule that needs nothing but the element itself, as `DenseOptimizer` takes.
template <class R>
concept ElementRule = OptimizerRule<R> && !detail::HasRowState<R> && !detail::HasDescent<R>;

/// A rule that `SparseOptimizer` takes: any `ElementRule`, or one that also keeps a number for each
/// row, with these members.
///
///     row_state                                               that number's name
///     static term(weight, gradient, Coefficients const&)      a `Pack` to average over the row
///     static for_row(float& state, float mean, Coefficients)  that row's coefficients
template <class R>
concept RowRule = OptimizerRule<R> && !detail::HasDescent<R>;

/// What a `RowRule` is told of an update.
using RowRates = UpdateRates;

}  // namespace shardlib
