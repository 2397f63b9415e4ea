#pragma once

#include <shardlib/optim/dense_optimizer.hpp>
#include <shardlib/optim/step.hpp>

#include <array>
#include <cmath>
#include <memory>
#include <vector>

namespace shardlib {

/// The defaults are PyTorch's.
struct AdamWOptions {
  /// The base rate, to which the schedule applies.
  double lr = 1e-3;
  /// What an update keeps of the first moment: 0 or more, and below 1.
  double beta1 = 0.9;
  /// The same for the second moment.
  double beta2 = 0.999;
  /// Added to the root of the second moment, after its bias correction.
  double eps = 1e-8;
  /// Decoupled: an update multiplies the weights by 1 - rate * this.
  double weight_decay = 1e-2;
  /// Tensors with a rate or a decay of their own.
  std::vector<ParameterGroup> groups{};
  /// If set, the optimizer leaves other tensors to another one.
  Selector only{};
  /// Of the moments: float32, or bfloat16 with stochastic rounding.
  DType state_dtype = DType::float32;
};

namespace detail {

struct AdamWRule {
  using Formula = AdamWFormula;
  static constexpr char const* name = "adamw";
  static constexpr bool uses_counts = true;
  static constexpr std::array state_names{"exp_avg", "exp_avg_sq"};

  double beta1;
  double beta2;
  double eps;

  [[nodiscard]] static bool uses_state() { return true; }
  [[nodiscard]] std::string describe() const {
    return concat("AdamW with betas ", beta1, " and ", beta2, ", and eps ", eps);
  }
  void validate() const {
    require_in_range("beta1", beta1, true);
    require_in_range("beta2", beta2, true);
    require_in_range("eps", eps);
  }

  /// For update number `t`, counted from 1.
  [[nodiscard]] SHARDLIB_HOST_DEVICE Formula::Coefficients coefficients(GroupRates rates,
                                                                        Index t) const {
    auto const narrow = [](double value) { return static_cast<float>(value); };
    auto const power = static_cast<double>(t);
    return {narrow(1 - rates.lr * rates.weight_decay),
            narrow(beta1),
            narrow(1 - beta1),
            narrow(beta2),
            narrow(1 - beta2),
            narrow(rates.lr / (1 - ::pow(beta1, power))),
            narrow(1 / ::sqrt(1 - ::pow(beta2, power))),
            narrow(eps)};
  }
};

}  // namespace detail

/// `torch.optim.AdamW`, with its moments sharded like the source's masters. See `step`.
template <class Place = Cpu, class Schedule = ConstantRate>
class AdamW : public detail::DenseOptimizer<detail::AdamWRule, Place> {
 public:
  /// Collective. `source` is any `ParameterSource`, and must outlive the optimizer. The host waits
  /// for the group's stream.
  /// @throws UsageError if an option is out of range.
  /// @throws MismatchError if ranks differ in the options.
  explicit AdamW(ParameterRef<Place> const& source, AdamWOptions const& options = {},
                 Schedule const& schedule = {})
      : AdamW::DenseOptimizer{source,
                              options,
                              {options.beta1, options.beta2, options.eps},
                              detail::AnySchedule<Place>{schedule}} {}
};

/// The placement is the source's.
template <ParameterSource Source, class Schedule = ConstantRate>
AdamW(Source&, AdamWOptions const& = {}, Schedule const& = {})
    -> AdamW<typename Source::Place, Schedule>;

/// Collective. A dense optimizer, such as `AdamW`, over all of a source's parameters, with its
/// state keyed by their names; or null if the source has none. See `DenseTables` for tables.
template <template <class, class> class Dense = AdamW, ParameterSource Source,
          class Options = AdamWOptions>
std::unique_ptr<Optimizer<typename Source::Place>> dense_optimizer(Source& source,
                                                                   Options const& options = {}) {
  if (source.parameters().empty()) return nullptr;
  return std::make_unique<Dense<typename Source::Place, ConstantRate>>(source, options);
}

}  // namespace shardlib
