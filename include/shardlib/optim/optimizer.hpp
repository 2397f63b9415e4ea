#pragma once

#include <shardlib/kernels/update.hpp>
#include <shardlib/optim/clip.hpp>
#include <shardlib/optim/parameter_group.hpp>
#include <shardlib/optim/schedule.hpp>
#include <shardlib/tensor/sharded_tensor.hpp>

#include <deque>
#include <span>
#include <string>
#include <vector>

namespace shardlib::detail {

/// The numbers in which parameter groups differ.
struct GroupRates {
  double lr;
  double weight_decay;
};

inline void require_in_range(std::string_view what, double value, bool is_fraction = false) {
  if (is_finite(value) && value >= 0 && (!is_fraction || value < 1)) return;
  throw UsageError(what, " is ", value, ". Use a finite number of 0 or more",
                   is_fraction ? " and below 1." : ".");
}

/// Turns a measured report into each group's plan, and counts the update.
template <class Rule, class Schedule>
struct PlanUpdate {
  using Plan = UpdatePlan<typename Rule::Formula::Coefficients>;

  Rule rule;
  Schedule schedule;
  ClipRule clip;
  StepReport* report;
  GroupRates const* groups;
  Index group_count;
  Plan* plans;

  SHARDLIB_HOST_DEVICE void operator()(Index /*thread*/) const {
    clip.decide(*report);
    for (Index g = 0; g < group_count; ++g) plans[g].skip = report->skipped;
    if (report->skipped) return;
    Index const step = report->updates++;
    for (Index g = 0; g < group_count; ++g) {
      GroupRates const now{schedule(groups[g].lr, step), groups[g].weight_decay};
      plans[g].gradient_factor = static_cast<float>(report->clip_factor / report->total_weight);
      plans[g].coefficients = rule.coefficients(now, step + 1);
      report->lr = now.lr;  // the optimizer's own group comes last
    }
  }
};

struct MarkSkipped {
  StepReport* report;
  SHARDLIB_HOST_DEVICE void operator()(Index /*thread*/) const { report->skipped = true; }
};

/// All of an optimizer but its arithmetic, which is the `Rule`: its `Formula`, its `name`, the
/// `state_names`, `uses_state()`, `describe()` and the `coefficients` of an update.
template <class Rule, class Source, class Schedule>
class Optimizer {
  static_assert(RateSchedule<Schedule>,
                "shardlib: a schedule must be trivially copyable and have `double operator()("
                "double base, Index step) const`; see WarmupCosine for a model");

 public:
  using Place = typename Source::Place;

  /// Bytes of state on this rank.
  [[nodiscard]] std::size_t state_bytes() const {
    return state_.size() * static_cast<std::size_t>(state_size_) * sizeof(float);
  }

  // A ShardSource. Its shards are the state, under names such as "wte.weight.exp_avg", and
  // then the count of updates, such as "adamw.updates".
  [[nodiscard]] std::span<Shard const> shards() const { return shards_; }
  void begin_access(StreamRef<Place> stream) const {
    last_use_.order(stream);  // the last update writes the state
  }
  void end_write(StreamRef<Place> stream) { last_use_.record(stream); }

  [[nodiscard]] ViewChoice& view() { return view_; }

  [[nodiscard]] bool has_pending_gradients() const {
    if constexpr (requires { meter_.source().has_pending_gradients(); }) {
      return meter_.source().has_pending_gradients();
    } else {
      return false;
    }
  }

 protected:
  /// Collective. `Options` has `lr`, `weight_decay`, `groups` and `only`.
  template <class Options>
  Optimizer(Source& source, Options const& options, Rule const& rule, Schedule const& schedule)
      : rule_{rule},
        schedule_{schedule},
        parameters_{select(source, options.only)},
        meter_{source, parameters_},
        last_use_{source.group().stream()} {
    Group<Place> const& group = source.group();
    std::vector<GroupRates> rates;
    std::vector<std::size_t> group_of;
    group.host().together("the set-up of an optimizer", [&] {
      rule.validate();
      if constexpr (requires { schedule.validate(); }) schedule.validate();
      rates = rates_of(options);
      group_of = assign(options.groups);
    });
    group.host().agree("the set-up of an optimizer", describe(rates, group_of));
    rates_ = local_buffer<GroupRates>(group, std::ssize(rates));
    plans_ = local_buffer<Plan>(group, std::ssize(rates));
    Place::copy(rates_.data(), rates.data(), rates_.bytes(), group.stream());
    if (rule.uses_state()) allocate_state();
    for (Parameter const& parameter : parameters_) tensors_.push_back(parameter.master.tensor);
    std::ranges::sort(tensors_);
    list_work(group_of);
    list_update_count(group.rank());
    group.synchronize(group.stream());
  }

 private:
  friend struct Stepper;

  using Formula = typename Rule::Formula;
  using Plan = UpdatePlan<typename Formula::Coefficients>;

  static std::vector<Parameter> select(Source& source, Selector const& only) {
    std::vector<Parameter> chosen;
    for (Parameter const& parameter : source.parameters()) {
      if (!only || only(*parameter.master.tensor)) chosen.push_back(parameter);
    }
    return chosen;
  }

  template <class Options>
  static std::vector<GroupRates> rates_of(Options const& options) {
    std::vector<GroupRates> rates;
    for (ParameterGroup const& group : options.groups) {
      if (!group.select) throw UsageError("a parameter group has no `select`. Give it one.");
      rates.push_back(
          {group.lr.value_or(options.lr), group.weight_decay.value_or(options.weight_decay)});
    }
    rates.push_back({options.lr, options.weight_decay});
    for (GroupRates const& rate : rates) {
      require_in_range("lr", rate.lr);
      require_in_range("weight_decay", rate.weight_decay);
    }
    return rates;
  }

  [[nodiscard]] std::vector<std::size_t> assign(std::span<ParameterGroup const> groups) const {
    std::vector<std::size_t> group_of;
    for (Parameter const& parameter : parameters_) {
      std::size_t g = 0;
      while (g < groups.size() && !groups[g].select(*parameter.master.tensor)) ++g;
      group_of.push_back(g);
    }
    return group_of;
  }

  [[nodiscard]] std::string describe(std::span<GroupRates const> rates,
                                     std::span<std::size_t const> group_of) const {
    std::string text = rule_.describe();
    TensorInfo const* last = nullptr;
    for (std::size_t i = 0; i < parameters_.size(); ++i) {
      TensorInfo const* const tensor = parameters_[i].master.tensor;
      if (std::exchange(last, tensor) == tensor) continue;
      text += concat('\n', quote(tensor->name), " with lr ", rates[group_of[i]].lr,
                     " and weight_decay ", rates[group_of[i]].weight_decay);
    }
    for (Index const step : {0, 1, 10, 1000, 100000}) {
      text += concat("\na schedule that gives ", schedule_(1.0, step), " at step ", step);
    }
    return text;
  }

  static Index padded(Parameter const& parameter) {
    return round_up(parameter.master.part.size(), block_size);
  }

  void allocate_state() {
    Group<Place> const& group = meter_.source().group();
    for (Parameter const& parameter : parameters_) state_size_ += padded(parameter);
    state_of(group).transport->require_memory(
        "the optimizer's state", bytes_of(state_size_ * Formula::state_count, DType::float32));
    LengthsSpec const spec{group.host().all_gather("the set-up of an optimizer", state_size_)};
    for (char const* name : Rule::state_names) {
      state_.emplace_back(group, spec, spec.shape(), init::Zeros{}, TensorOptions{.name = name});
    }
  }

  /// Builds the update's tasks, and the shards of the state.
  void list_work(std::span<std::size_t const> group_of) {
    Index offset = 0;
    for (std::size_t i = 0; i < parameters_.size(); ++i) {
      Parameter const& parameter = parameters_[i];
      Update<Formula> update{{parameter.master.data, parameter.master.dtype},
                             {parameter.gradient, parameter.gradient_dtype},
                             {parameter.compute, parameter.compute_dtype},
                             {},
                             plans_.data() + group_of[i]};
      for (std::size_t k = 0; k < state_.size(); ++k) {
        update.state[k] = state_[k].local_shards().front().view.data() + offset;
        list_state_shard(parameter.master, state_[k].name(), update.state[k]);
      }
      tasks_.add(update, parameter.master.part.size());
      offset += padded(parameter);
    }
    Group<Place> const& group = meter_.source().group();
    tasks_.upload(group.stream(), group.allocator());
  }

  void list_state_shard(Shard shard, std::string const& role, float* data) {
    shard.tensor = &state_infos_.emplace_back(
        TensorInfo{shard.tensor->name + '.' + role, shard.tensor->shape});
    shard.data = data;
    shard.dtype = DType::float32;
    shards_.push_back(shard);
  }

  void list_update_count(int rank) {
    static_assert(offsetof(StepReport, updates) == 0);
    TensorInfo const& info =
        state_infos_.emplace_back(TensorInfo{concat(Rule::name, ".updates"), {}});
    shards_.push_back(
        {&info, {}, {0, 1}, meter_.report(), dtype_of<Index>, Place::memory, rank == 0});
  }

  [[nodiscard]] Index gradient_version() const {
    if constexpr (requires { meter_.source().gradient_version(); }) {
      return meter_.source().gradient_version();
    } else {
      return 0;
    }
  }

  Reading measure(StreamRef<Place> stream, std::string_view label) {
    last_use_.order(stream);  // an earlier step or write may be using the report and the state
    measured_version_ = gradient_version();
    return meter_.measure(stream, label);
  }

  void require_measured() const {
    if (measured_version_ == gradient_version()) return;
    throw UsageError(
        "`apply` needs the norm. Call `measure` first, after the last backward pass, or call "
        "`step`.");
  }

  void update(ClipRule clip, StreamRef<Place> stream) {
    shardlib::for_each(stream, 1,
                       PlanUpdate<Rule, Schedule>{rule_, schedule_, clip, meter_.report(),
                                                  rates_.data(), rates_.size(), plans_.data()});
    Loops<Place>::for_each_pack(stream, tasks_.list());
  }

  void end_step(bool updated, StreamRef<Place> stream) {
    updated ? meter_.source().end_update(stream)
            : shardlib::for_each(stream, 1, MarkSkipped{meter_.report()});
    meter_.source().clear_gradients(stream);
    measured_version_.reset();
    last_use_.record(stream);
  }

  Rule rule_;
  Schedule schedule_;
  std::vector<Parameter> parameters_;
  GradientMeter<Source> meter_;
  Buffer<GroupRates, Place> rates_;
  Buffer<Plan, Place> plans_;
  Index state_size_ = 0;
  std::vector<ShardedTensor<float, LengthsSpec, Place>> state_;
  std::deque<TensorInfo> state_infos_;
  std::vector<Shard> shards_;
  TaskTable<Update<Formula>, Place> tasks_;
  std::optional<Index> measured_version_;
  /// Of `parameters_`, in order of address.
  std::vector<TensorInfo const*> tensors_;
  ViewChoice view_;
  LastUse<Place> last_use_;
};

}  // namespace shardlib::detail
