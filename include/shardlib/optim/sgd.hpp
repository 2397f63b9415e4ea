#pragma once

#include <shardlib/optim/dense_optimizer.hpp>
#include <shardlib/optim/step.hpp>

#include <array>
#include <vector>

namespace shardlib {

/// The defaults are PyTorch's.
struct SgdOptions {
  /// The base rate, to which the schedule applies.
  double lr = 1e-3;
  /// At zero the optimizer has no state.
  double momentum = 0;
  /// An L2 penalty: this times the weight joins the gradient, after clipping.
  double weight_decay = 0;
  /// It needs a momentum above 0.
  bool nesterov = false;
  /// Tensors with a rate or a decay of their own.
  std::vector<ParameterGroup> groups{};
  /// If set, the optimizer leaves other tensors to another one.
  Selector only{};
  /// Of the momentum: float32, or bfloat16 with stochastic rounding.
  DType state_dtype = DType::float32;
};

namespace detail {

struct SgdRule {
  using Formula = SgdFormula;
  static constexpr char const* name = "sgd";
  static constexpr bool uses_counts = false;
  static constexpr std::array state_names{"momentum_buffer"};

  double momentum;
  bool nesterov;

  [[nodiscard]] bool uses_state() const { return momentum != 0; }
  [[nodiscard]] std::string describe() const {
    return concat("SGD with momentum ", momentum, nesterov ? ", Nesterov's" : "");
  }
  void validate() const {
    require_in_range("momentum", momentum);
    if (nesterov && momentum == 0) throw UsageError("nesterov needs a momentum above 0.");
  }

  [[nodiscard]] SHARDLIB_HOST_DEVICE Formula::Coefficients coefficients(GroupRates rates,
                                                                        Index /*t*/) const {
    return {static_cast<float>(rates.lr), static_cast<float>(rates.weight_decay),
            static_cast<float>(momentum), nesterov};
  }
};

}  // namespace detail

/// `torch.optim.SGD`, with its momentum sharded like the source's masters. See `step`.
template <class Place = Cpu, class Schedule = ConstantRate>
class Sgd : public detail::DenseOptimizer<detail::SgdRule, Place> {
 public:
  /// Collective. `source` is any `ParameterSource`, and must outlive the optimizer. The host waits
  /// for the group's stream.
  /// @throws UsageError if an option is out of range.
  /// @throws MismatchError if ranks differ in the options.
  explicit Sgd(ParameterRef<Place> const& source, SgdOptions const& options = {},
               Schedule const& schedule = {})
      : Sgd::DenseOptimizer{source,
                            options,
                            {options.momentum, options.nesterov},
                            detail::AnySchedule<Place>{schedule}} {}
};

/// The placement is the source's.
template <ParameterSource Source, class Schedule = ConstantRate>
Sgd(Source&, SgdOptions const& = {}, Schedule const& = {}) -> Sgd<typename Source::Place, Schedule>;

}  // namespace shardlib
