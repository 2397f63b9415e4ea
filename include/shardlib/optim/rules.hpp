#pragma once

#include <shardlib/kernels/rule.hpp>
#include <shardlib/optim/host_rates.hpp>

#include <array>
#include <cmath>
#include <string>

/// Models of `OptimizerRule`.
namespace shardlib::rules {

/// Adam with decoupled weight decay (Loshchilov and Hutter, 2019), as `torch.optim.AdamW` has it.
struct AdamW {
  /// What checkpoints call the rule and its two moments.
  /// @{
  static constexpr char const* name = "adamw";
  static constexpr std::array element_state{"exp_avg", "exp_avg_sq"};
  /// @}

  /// These mean what they do in `AdamWOptions`.
  /// @{
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  /// @}

  /// The numbers of one update, in fp32.
  struct Coefficients {
    float decay;  ///< 1 - rate * weight decay
    /// What each moment keeps, and what it takes of the gradient.
    /// @{
    float beta1;
    float one_minus_beta1;
    float beta2;
    float one_minus_beta2;
    /// @}
    float step_size;   ///< rate / (1 - beta1^t)
    float root_scale;  ///< 1 / sqrt(1 - beta2^t)
    float eps;         ///< Added to the root of the second moment.
  };

  /// The settings, for ranks to compare.
  [[nodiscard]] std::string describe() const {
    return detail::concat("AdamW with betas ", beta1, " and ", beta2, ", and eps ", eps);
  }

  /// Throws `UsageError` unless the betas are in [0, 1), and `eps` is finite and not negative.
  void validate(double /*weight_decay*/) const {
    detail::require_in_range("beta1", beta1, true);
    detail::require_in_range("beta2", beta2, true);
    detail::require_in_range("eps", eps);
  }

  /// Runs on the device, once for each tensor in each update.
  [[nodiscard]] SHARDLIB_HOST_DEVICE Coefficients coefficients(UpdateRates rates) const {
    auto const narrow = [](double value) { return static_cast<float>(value); };
    auto const power = static_cast<double>(rates.update);
    return {narrow(1 - rates.lr * rates.weight_decay),
            narrow(beta1),
            narrow(1 - beta1),
            narrow(beta2),
            narrow(1 - beta2),
            narrow(rates.lr / (1 - ::pow(beta1, power))),
            narrow(1 / ::sqrt(1 - ::pow(beta2, power))),
            narrow(eps)};
  }

  /// Updates some elements and their moments.
  template <class Pack>
  SHARDLIB_INLINE static void advance(Pack& weight, Pack const& gradient, Pack* state,
                                      Coefficients const& c) {
    Pack& mean = state[0];
    Pack& square = state[1];
    mean = mean * c.beta1 + gradient * c.one_minus_beta1;
    square = square * c.beta2 + gradient * gradient * c.one_minus_beta2;
    weight = weight * c.decay - mean * c.step_size / (square.sqrt() * c.root_scale + c.eps);
  }
};

/// Gradient descent with momentum, and with weight decay as an L2 penalty: `torch.optim.SGD`.
struct Sgd {
  /// What checkpoints call the rule and its momentum.
  /// @{
  static constexpr char const* name = "sgd";
  static constexpr std::array element_state{"momentum_buffer"};
  /// @}
  /// No coefficient depends on the count of updates.
  static constexpr bool ignores_update = true;

  /// These mean what they do in `SgdOptions`.
  /// @{
  double momentum = 0;
  bool nesterov = false;
  /// @}

  /// The numbers of one update, in fp32.
  struct Coefficients {
    /// The scheduled rate, the group's decay and the rule's settings.
    /// @{
    float rate;
    float weight_decay;
    float momentum;
    bool nesterov;
    /// @}
  };

  /// Without momentum there is nothing to keep.
  [[nodiscard]] bool uses_state() const { return momentum != 0; }

  /// The settings, for ranks to compare.
  [[nodiscard]] std::string describe() const {
    return detail::concat("SGD with momentum ", momentum, nesterov ? ", Nesterov's" : "");
  }

  /// Throws `UsageError` for a negative momentum, or for `nesterov` without any.
  void validate(double /*weight_decay*/) const {
    detail::require_in_range("momentum", momentum);
    if (nesterov && momentum == 0) throw UsageError("nesterov needs a momentum above 0.");
  }

  /// Runs on the device, once for each tensor in each update.
  [[nodiscard]] SHARDLIB_HOST_DEVICE Coefficients coefficients(UpdateRates rates) const {
    return {static_cast<float>(rates.lr), static_cast<float>(rates.weight_decay),
            static_cast<float>(momentum), nesterov};
  }

  /// Updates some elements and their momentum.
  template <class Pack>
  SHARDLIB_INLINE static void advance(Pack& weight, Pack const& gradient, Pack* state,
                                      Coefficients const& c) {
    Pack& velocity = state[0];
    Pack const penalised = gradient + weight * c.weight_decay;
    velocity = velocity * c.momentum + penalised;
    weight = weight - (c.nesterov ? penalised + velocity * c.momentum : velocity) * c.rate;
  }
};

}  // namespace shardlib::rules
