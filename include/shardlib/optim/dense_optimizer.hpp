#pragma once

#include <shardlib/kernels/update.hpp>
#include <shardlib/optim/gradient_meter.hpp>
#include <shardlib/optim/parameter_runs.hpp>
#include <shardlib/optim/step.hpp>

#include <memory>
#include <span>
#include <vector>

namespace shardlib {

struct Cuda;

/// What a `DenseOptimizer` or a `MatrixOptimizer` has besides its rule. Every rank gives the same.
struct DenseOptions {
  /// The base rate, to which the schedule applies.
  double lr = 1e-3;
  /// The rule decides what it means.
  double weight_decay = 0;
  /// Tensors with a rate or a decay of their own.
  std::vector<ParameterGroup> groups{};
  /// If set, the optimizer leaves other tensors to another one.
  Selector only{};
  /// The dtype of the rule's state: float32, or bfloat16 with stochastic rounding.
  DType state_dtype = DType::float32;
};

namespace detail {

/// The `DenseOptions` among the options of a stock optimizer.
template <class Options>
DenseOptions dense_options(Options const& options) {
  return {options.lr, options.weight_decay, options.groups, options.only, options.state_dtype};
}

/// The memory that a dense optimizer's kernels work on.
struct ShardsToUpdate {
  std::span<Parameter const> parameters;
  UpdateRuns runs;
  Index tensor_count;
  /// For each name of the rule's state in turn, a shard for each parameter.
  std::span<Shard const> state;
  /// The status of their source.
  SourceStatus const& status;
  /// Gives fp32 zeros in the shape of the parameters.
  Callback<std::vector<Shard>()> make_scratch;
};

/// Where a kernel finds a section of these weights. A skipped step leaves them, so all are updated.
inline WeightArrays section_of(WeightArrays const& weights, Memory memory,
                               OffloadPlan::Section& section) {
  if (weights.codes.codec != BlockCodec::none) section.take_whole_blocks();
  return {section.of(weights.master, memory, ArrayUse::update),
          section.of(weights.compute, memory, ArrayUse::update),
          weights.position + static_cast<std::uint32_t>(section.first),
          section.of(weights.codes, memory)};
}

/// The arrays of `WeightArrays`: a master, with a compute copy or with codes and scales.
inline constexpr std::size_t most_weight_arrays = 3;

/// The part of a dense optimizer that depends on its rule. The rest is compiled once.
template <class Place>
class RuleKernels {
 public:
  virtual ~RuleKernels() = default;

  /// Collective, and called once.
  virtual void prepare(Group<Place> const& group, ShardsToUpdate const& shards) = 0;
  virtual void update(Planning const& planning, StreamRef<Place> stream) = 0;
};

/// Runs an `ElementRule`, and the first pass of a matrix rule.
template <class Rule, class Place>
class ElementKernels : public RuleKernels<Place> {
 public:
  explicit ElementKernels(Rule const& rule) : rule_{rule} {}

  void prepare(Group<Place> const& group, ShardsToUpdate const& shards) override {
    list_tasks(group, shards, {});
  }

  void update(Planning const& planning, StreamRef<Place> stream) override {
    shardlib::for_each(stream, planning.tensor_count,
                       PlanUpdates<Rule>{rule_, planning, plans_.data()});
    if constexpr (HasDescent<Rule>) {
      tasks_.run(stream);
    } else {
      write_masters(tasks_, stream);
    }
  }

 protected:
  using Plan = UpdatePlan<typename Rule::Coefficients>;

  /// With `directions`, the tasks write those in place of the weights.
  void list_tasks(Group<Place> const& group, ShardsToUpdate const& shards,
                  std::span<Shard const> directions) {
    plans_ = local_buffer<Plan>(group, shards.tensor_count);
    std::size_t const count = shards.parameters.size();
    tasks_ = {stage_of<Place>(shards.status), most_weight_arrays + 1 + state_slots<Rule>};
    for (ParameterRun const& run : shards.runs.tasks) {
      Memory const memory = shards.parameters[run.parameter].master.memory;
      tasks_.add(run.count, [&](OffloadPlan::Section& section) {
        Update<Rule> task{
            directions.empty() ? section_of(run.weights, memory, section)
                               : section_of({{run.in(directions)}, {}, run.weights.position},
                                            Place::memory, section),
            section.of(run.gradient, memory, ArrayUse::read), plans_.data() + run.tensor};
        for (std::size_t k = 0; k * count < shards.state.size(); ++k) {
          std::span const state = shards.state.subspan(k * count, count);
          task.state_dtype = state.front().dtype;
          task.state[k] =
              section.of({run.in(state), task.state_dtype}, memory, ArrayUse::update).data;
        }
        return task;
      });
      encodes_ |= run.weights.codes.codec != BlockCodec::none;
    }
    encoded_later_ = shards.runs.encoded_later;
    tasks_.upload(group);
  }

  /// Runs tasks that write the masters, and with them any codes.
  template <class Task>
  void write_masters(StreamedTasks<Task, Place> const& tasks, StreamRef<Place> stream) const {
    if (encodes_) {
      return tasks.run(stream, [&](TaskList<Task> const& list) {
        Loops<Place>::for_each_pack_then_block(stream, list);
      });
    }
    tasks.run(stream);
    for (ParameterRun const& run : encoded_later_) {
      Loops<Place>::for_each_row(stream, ceil_div(run.count, block_size),
                                 EncodeBlocks{run.weights.master, run.weights.codes});
    }
  }

  Rule rule_;
  /// A plan for each tensor.
  Buffer<Plan, Place> plans_;

 private:
  StreamedTasks<Update<Rule>, Place> tasks_;
  bool encodes_ = false;
  std::vector<ParameterRun> encoded_later_;
};

/// The compiled mode has this ready for the stock rules, so a program compiles none of their
/// kernels.
template <class Rule, class Place>
RuleKernels<Place>* new_element_kernels(Rule const& rule) {
  return new ElementKernels<Rule, Place>{rule};
}

template <class Rule>
constexpr bool check_element_rule() {
  if constexpr (check_rule<Rule>()) {
    static_assert(
        !HasRowState<Rule>,
        "shardlib: a rule with `row_state` needs whole rows; give it to a SparseOptimizer");
    static_assert(
        !HasDescent<Rule>,
        "shardlib: a rule with `descend` needs whole matrices; give it to a MatrixOptimizer");
  }
  return true;
}

}  // namespace detail

/// Updates each element of a source by a rule, with the rule's state sharded like the masters. See
/// `OptimizerRule` and `step`.
template <class Place = Cpu>
class DenseOptimizer : public Optimizer<Place> {
 public:
  /// Collective. `source` is any `ParameterSource`, and must outlive the optimizer. The host waits
  /// for the group's stream.
  /// @throws UsageError if an option is out of range.
  /// @throws MismatchError if ranks differ in the rule or the options.
  template <class Rule, class Schedule = ConstantRate>
  DenseOptimizer(ParameterRef<Place> const& source, Rule const& rule,
                 DenseOptions const& options = {}, Schedule const& schedule = {})
      : DenseOptimizer{source} {
    static_assert(detail::check_element_rule<Rule>());
    if constexpr (ElementRule<Rule>)
      set_up(detail::RuleInfo{rule}, detail::new_element_kernels<Rule, Place>(rule), options,
             detail::AnySchedule<Place>{schedule});
  }

 protected:
  explicit DenseOptimizer(ParameterRef<Place> const& source) : Optimizer<Place>{source} {}

  /// Collective. It takes `kernels` over.
  void set_up(detail::RuleInfo const& rule, detail::RuleKernels<Place>* kernels,
              DenseOptions const& options, detail::AnySchedule<Place> const& schedule);

 private:
  detail::ExactSum* measure(Norm norm, StreamRef<Place> stream) override;
  [[nodiscard]] std::span<Parameter const> dense_parameters() const override;
  void update(StreamRef<Place> stream) override;

  detail::RuleKernels<Place>* kernels_ = nullptr;
  detail::GradientMeter<Place>* meter_ = nullptr;
};

/// The placement is the source's.
template <class Source, class Rule, class Schedule = ConstantRate>
DenseOptimizer(Source&, Rule const&, DenseOptions const& = {}, Schedule const& = {})
    -> DenseOptimizer<PlaceOfSource<Source>>;

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/optim/dense_optimizer.ipp>
#endif
