#pragma once

#include <shardlib/optim/dense_optimizer.hpp>
#include <shardlib/optim/rules.hpp>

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
  /// The dtype of the momentum: float32, or bfloat16 with stochastic rounding.
  DType state_dtype = DType::float32;
};

#ifdef SHARDLIB_COMPILED
extern template detail::RuleKernels<Cpu>* detail::new_element_kernels<rules::Sgd, Cpu>(
    rules::Sgd const&);
extern template detail::RuleKernels<Cuda>* detail::new_element_kernels<rules::Sgd, Cuda>(
    rules::Sgd const&);
#endif

/// `torch.optim.SGD`, with its momentum sharded like the source's masters. See `step`.
template <class Place = Cpu, class Schedule = ConstantRate>
class Sgd : public DenseOptimizer<Place> {
 public:
  /// Collective. `source` is any `ParameterSource`, and must outlive the optimizer. The host waits
  /// for the group's stream.
  /// @throws UsageError if an option is out of range.
  /// @throws MismatchError if ranks differ in the options.
  explicit Sgd(ParameterRef<Place> const& source, SgdOptions const& options = {},
               Schedule const& schedule = {})
      : DenseOptimizer<Place>{source, rules::Sgd{options.momentum, options.nesterov},
                              detail::dense_options(options), schedule} {}
};

/// The placement is the source's.
template <class Source, class Schedule = ConstantRate>
Sgd(Source&, SgdOptions const& = {}, Schedule const& = {}) -> Sgd<PlaceOfSource<Source>, Schedule>;

}  // namespace shardlib
