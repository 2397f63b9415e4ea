#pragma once

#include <shardlib/optim/rules.hpp>

#include <array>

namespace shardlib {

/// Models of `RowRule`, for `SparseOptimizer`.
namespace rows {

/// What `RowwiseAdagrad` does with `weight_decay`.
enum class Decay : std::uint8_t {
  /// `weight_decay` must then be 0.
  none,
  /// The decay joins the gradient.
  l2,
  /// A touched row is multiplied by 1 - rate * `weight_decay`.
  decoupled,
};

/// Adagrad with one accumulator for each row, of the mean of its squared gradient.
struct RowwiseAdagrad {
  /// What checkpoints call the rule and its state, which is one float for each row.
  /// @{
  static constexpr char const* name = "rowwise_adagrad";
  static constexpr std::array<char const*, 0> element_state{};
  static constexpr char const* row_state = "row_sum";
  /// @}

  /// Added to the root of the accumulator.
  double eps = 1e-8;
  /// It must be chosen if `weight_decay` is not 0.
  Decay decay = Decay::none;

  /// The numbers of one update, and after `for_row` those of one row.
  struct Coefficients {
    /// Multiplies the gradient. `for_row` divides it by the root of the row's sum plus `eps`.
    float rate;
    /// The rule's `eps`.
    float eps;
    /// `weight_decay` under `Decay::l2`, or else 0.
    float penalty;
    /// Multiplies the weight.
    float kept;
  };

  /// The settings, for ranks to compare.
  [[nodiscard]] std::string describe() const {
    return detail::concat("eps ", eps, ", decay ", static_cast<int>(decay));
  }

  /// Throws `UsageError` for a negative or non-finite `eps`, or a decay under `Decay::none`.
  void validate(double weight_decay) const {
    detail::require_in_range("eps", eps);
    if (weight_decay == 0 || decay != Decay::none) return;
    throw UsageError("weight_decay is ", weight_decay,
                     ", but the rule has no decay. Choose Decay::l2 or Decay::decoupled.");
  }

  /// Runs on the device, once for each table in each update.
  [[nodiscard]] SHARDLIB_HOST_DEVICE Coefficients coefficients(UpdateRates rates) const {
    return {static_cast<float>(rates.lr), static_cast<float>(eps),
            static_cast<float>(decay == Decay::l2 ? rates.weight_decay : 0),
            static_cast<float>(decay == Decay::decoupled ? 1 - rates.lr * rates.weight_decay : 1)};
  }

  /// The squared gradient, with any L2 penalty.
  template <class Pack>
  SHARDLIB_INLINE static Pack term(Pack const& weight, Pack const& gradient,
                                   Coefficients const& c) {
    Pack const penalised = gradient + weight * c.penalty;
    return penalised * penalised;
  }

  /// Adds the row's mean term to its `sum`, and returns the coefficients for that row.
  SHARDLIB_INLINE static Coefficients for_row(float& sum, float mean, Coefficients c) {
    using One = detail::ScalarPack;
    sum = (One{sum} + mean).sum();
    c.rate = (One{c.rate} / (One{sum}.sqrt() + c.eps)).sum();
    c.kept = (One{c.kept} - One{c.rate} * c.penalty).sum();
    return c;
  }

  /// Updates some elements of a row, with what `for_row` returned.
  template <class Pack>
  SHARDLIB_INLINE static void advance(Pack& weight, Pack const& gradient, Pack* /*state*/,
                                      Coefficients const& c) {
    weight = weight * c.kept - gradient * c.rate;
  }
};

/// `torch.optim.Adagrad`. Decay joins the gradient, of touched rows only.
struct Adagrad {
  /// What checkpoints call the rule and its state, which is each element's sum of squares.
  /// @{
  static constexpr char const* name = "adagrad";
  static constexpr std::array element_state{"sum"};
  /// @}

  /// Added to the root of the sum.
  double eps = 1e-10;

  /// The numbers of one update.
  struct Coefficients {
    /// The scheduled rate, `eps` and `weight_decay`, in fp32.
    /// @{
    float rate;
    float eps;
    float penalty;
    /// @}
  };

  /// The settings, for ranks to compare.
  [[nodiscard]] std::string describe() const { return detail::concat("eps ", eps); }
  /// Throws `UsageError` if `eps` is negative or not finite.
  void validate(double /*weight_decay*/) const { detail::require_in_range("eps", eps); }

  /// Runs on the device, once for each table in each update.
  [[nodiscard]] SHARDLIB_HOST_DEVICE Coefficients coefficients(UpdateRates rates) const {
    return {static_cast<float>(rates.lr), static_cast<float>(eps),
            static_cast<float>(rates.weight_decay)};
  }

  /// Updates some elements of a row, and their sums.
  template <class Pack>
  SHARDLIB_INLINE static void advance(Pack& weight, Pack const& gradient, Pack* sum,
                                      Coefficients const& c) {
    Pack const penalised = gradient + weight * c.penalty;
    sum[0] = sum[0] + penalised * penalised;
    weight = weight - penalised * c.rate / (sum[0].sqrt() + c.eps);
  }
};

/// Plain gradient descent, with decay on touched rows only.
struct Sgd {
  /// What checkpoints call the rule.
  static constexpr char const* name = "sparse_sgd";
  /// The rule keeps no state.
  static constexpr std::array<char const*, 0> element_state{};

  /// The numbers of one update.
  struct Coefficients {
    /// The scheduled rate and `weight_decay`, in fp32.
    /// @{
    float rate;
    float penalty;
    /// @}
  };

  /// Runs on the device, once for each table in each update.
  [[nodiscard]] SHARDLIB_HOST_DEVICE static Coefficients coefficients(UpdateRates rates) {
    return {static_cast<float>(rates.lr), static_cast<float>(rates.weight_decay)};
  }

  /// Updates some elements of a row. The decay joins the gradient.
  template <class Pack>
  SHARDLIB_INLINE static void advance(Pack& weight, Pack const& gradient, Pack* /*state*/,
                                      Coefficients const& c) {
    weight = weight - (gradient + weight * c.penalty) * c.rate;
  }
};

/// AdamW on touched rows only, with the bias correction of the optimizer's count of updates.
struct Adam {
  /// What checkpoints call the rule and its two moments, "exp_avg" and "exp_avg_sq".
  /// @{
  static constexpr char const* name = "sparse_adam";
  static constexpr std::array element_state = rules::AdamW::element_state;
  /// @}

  /// These mean what they do in `AdamWOptions`.
  /// @{
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  /// @}

  /// The numbers of one update are the dense rule's.
  using Coefficients = rules::AdamW::Coefficients;

  /// The settings, for ranks to compare.
  [[nodiscard]] std::string describe() const { return rules::AdamW{beta1, beta2, eps}.describe(); }
  /// Throws `UsageError` unless the betas are in [0, 1), and `eps` is finite and not negative.
  void validate(double /*weight_decay*/) const { rules::AdamW{beta1, beta2, eps}.validate(0); }

  /// Runs on the device, once for each table in each update.
  [[nodiscard]] SHARDLIB_HOST_DEVICE Coefficients coefficients(UpdateRates rates) const {
    return rules::AdamW{beta1, beta2, eps}.coefficients(rates);
  }

  /// Updates some elements of a row, and their moments. Untouched rows' moments do not decay.
  template <class Pack>
  SHARDLIB_INLINE static void advance(Pack& weight, Pack const& gradient, Pack* state,
                                      Coefficients const& c) {
    rules::AdamW::advance(weight, gradient, state, c);
  }
};

}  // namespace rows
}  // namespace shardlib
