#pragma once

#include <shardlib/optim/dense_optimizer.hpp>
#include <shardlib/optim/rules.hpp>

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
  /// The dtype of the moments: float32, or bfloat16 with stochastic rounding.
  DType state_dtype = DType::float32;
};

#ifdef SHARDLIB_COMPILED
extern template detail::RuleKernels<Cpu>* detail::new_element_kernels<rules::AdamW, Cpu>(
    rules::AdamW const&);
extern template detail::RuleKernels<Cuda>* detail::new_element_kernels<rules::AdamW, Cuda>(
    rules::AdamW const&);
#endif

/// `torch.optim.AdamW`, with its moments sharded like the source's masters. See `step`.
template <class Place = Cpu, class Schedule = ConstantRate>
class AdamW : public DenseOptimizer<Place> {
 public:
  /// Collective. `source` is any `ParameterSource`, and must outlive the optimizer. The host waits
  /// for the group's stream.
  /// @throws UsageError if an option is out of range.
  /// @throws MismatchError if ranks differ in the options.
  explicit AdamW(ParameterRef<Place> const& source, AdamWOptions const& options = {},
                 Schedule const& schedule = {})
      : DenseOptimizer<Place>{source, rules::AdamW{options.beta1, options.beta2, options.eps},
                              detail::dense_options(options), schedule} {
    for (auto& [tensor, settings] : this->status()->settings)
      settings.insert({{"beta1", options.beta1}, {"beta2", options.beta2}, {"eps", options.eps}});
  }
};

/// The placement is the source's.
template <class Source, class Schedule = ConstantRate>
AdamW(Source&, AdamWOptions const& = {}, Schedule const& = {})
    -> AdamW<PlaceOfSource<Source>, Schedule>;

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
