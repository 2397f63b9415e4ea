#pragma once

#include <shardlib/checkpoint/load.hpp>
#include <shardlib/checkpoint/save.hpp>
#include <shardlib/fsdp/fully_sharded.hpp>
#include <shardlib/optim/adamw.hpp>
#include <shardlib/optim/ema.hpp>
#include <shardlib/optim/sgd.hpp>

#include <doctest/doctest.h>

#include "sequences/reference.hpp"

namespace test {

/// Makes a script's calls on one rank, and holds each result against the reference's.
///
/// A call that has no right result must be refused. Any other must not be.
template <class Param>
class Player {
 public:
  Player(sl::Group<> const& world, Script const& script, Layout const& layout,
         Reference const& reference)
      : expected{reference},
        world_{world},
        script_{script},
        fsdp_{world, model(), units(), with_weights(layout.options)},
        scaler_{world, {.initial_scale = first_scale, .growth_interval = growth_interval}},
        ema_{fsdp_, {ema_decay, script.is_unbiased}} {
    for (std::size_t i = 0; i < script.optimizers.size(); ++i) {
      script.has_schedule
          ? add_optimizer(i, sl::WarmupCosine{warmup_steps, total_steps, least_rate})
          : add_optimizer(i, sl::ConstantRate{});
    }
    if (script.scaler_on >= 0)
      optimizers_[static_cast<std::size_t>(script.scaler_on)]->use(scaler_);
  }

  [[nodiscard]] sl::State state(sl::ViewKind view) {
    sl::State all{fsdp_, scaler_, ema_};
    for (std::size_t i = 0; i < optimizers_.size(); ++i)
      all.add(sl::prefixed(std::to_string(i) + '.', *optimizers_[i]));
    if (view == sl::ViewKind::full) return sl::FullView{all};
    return view == sl::ViewKind::local ? sl::State{sl::LocalView{all}} : all;
  }

  /// Returns whether it has saved.
  bool save(Action const& action, std::filesystem::path const& folder) {
    auto const write = [&] { sl::save(world_, folder, state(action.view)); };
    expected.has_gradients ? refused(write) : write();
    return !expected.has_gradients;
  }

  void play(Action const& action) {
    using Kind = Action::Kind;
    switch (action.kind) {
      case Kind::passes:
        return passes(action);
      case Kind::root_twice:
        return root_twice();
      case Kind::step:
        return step(action);
      case Kind::discard:
        return discard(true);
      case Kind::freeze:
        return freeze(action.mask);
      case Kind::set_rates:
        for (auto const& optimizer : optimizers_)
          optimizer->set_rates([&](double base) { return base * action.number; });
        expected.rate_factor = action.number;
        return;
      case Kind::write:
        return write(action);
      case Kind::look_at_average:
        expected.average_buffer();
        return ema_.swapped_in({}, [&] { forward(0, &Reference::Tensor::average); });
      default:
        return check_shards();
    }
  }

  void check_shards() {
    fsdp_.begin_access({});
    expected.average_buffer();
    for (sl::Shard const& shard : fsdp_.shards()) {
      std::size_t const t = number_of(*shard.tensor);
      for (Index i = 0; t < script_.tensors.size() && i < shard.part.size(); ++i) {
        check_near(static_cast<float const*>(shard.data)[i],
                   expected.tensors[t].weights[static_cast<std::size_t>(shard.part.begin + i)],
                   1e-4);
      }
    }
    check_near(*buffer(), expected.buffer, 1e-6);
  }

  Reference expected;
  int refusals = 0;

 private:
  using Values = std::vector<double> Reference::Tensor::*;

  [[nodiscard]] sl::Model<> model() const {
    sl::Model made;
    for (TensorPlan const& tensor : script_.tensors)
      made.add(tensor.name, {tensor.size}, sl::init::Zeros{});
    made.add_buffer("mean", {1}, sl::init::Zeros{}, {.averaged = true});
    made.tie("head", {0});
    return made;
  }

  [[nodiscard]] sl::wrap::Explicit units() const {
    sl::wrap::Explicit wrap;
    for (std::size_t unit = 1; unit < script_.units; ++unit)
      wrap.list.push_back({"block" + std::to_string(unit), {}});
    for (std::size_t t = 0; t < script_.tensors.size(); ++t) {
      if (script_.tensors[t].unit > 0)
        wrap.list[script_.tensors[t].unit - 1].tensors.push_back({t});
    }
    return wrap;
  }

  [[nodiscard]] std::size_t number_of(sl::TensorInfo const& tensor) const {
    return static_cast<std::size_t>(
        std::ranges::find(script_.tensors, tensor.name, &TensorPlan::name) -
        script_.tensors.begin());
  }

  [[nodiscard]] sl::ShardingOptions with_weights(sl::ShardingOptions options) const {
    options.initial_values = [this](sl::TensorInfo const& tensor, sl::Range range,
                                    std::span<float> values) {
      for (Index i = 0; tensor.name != "mean" && i < range.size(); ++i)
        values[static_cast<std::size_t>(i)] = first_weight(number_of(tensor), range.begin + i);
    };
    return options;
  }

  template <class Schedule>
  void add_optimizer(std::size_t i, Schedule schedule) {
    OptimizerPlan const& plan = script_.optimizers[i];
    auto const only = [this, i](sl::TensorInfo const& tensor) {
      return std::cmp_equal(script_.tensors[number_of(tensor)].optimizer, i);
    };
    std::vector<sl::ParameterGroup> const groups{
        {[this](sl::TensorInfo const& tensor) {
           return script_.tensors[number_of(tensor)].is_held_still;
         },
         0.0}};
    if (plan.is_adamw) {
      optimizers_.push_back(std::make_unique<sl::AdamW<sl::Cpu, Schedule>>(
          fsdp_,
          sl::AdamWOptions{.lr = plan.lr,
                           .eps = adam_eps,
                           .weight_decay = plan.weight_decay,
                           .groups = groups,
                           .only = only},
          schedule));
    } else {
      optimizers_.push_back(std::make_unique<sl::Sgd<sl::Cpu, Schedule>>(
          fsdp_, sl::SgdOptions{plan.lr, plan.momentum, plan.weight_decay, false, groups, only},
          schedule));
    }
  }

  [[nodiscard]] float* buffer() const {
    return fsdp_.template buffer<float>({script_.tensors.size()}).data();
  }

  static void check_near(double found, double wanted, double tolerance) {
    if (found == wanted || std::abs(found - wanted) <= tolerance * (1 + std::abs(wanted))) return;
    throw std::runtime_error{
        sl::detail::concat("found ", found, " where the reference has ", wanted)};
  }

  void refused(std::function<void()> const& call) {
    try {
      call();
    } catch (sl::UsageError const&) {
      ++refusals;
      return;
    }
    throw std::runtime_error{"a call that has no right result was not refused"};
  }

  void forward(unsigned skipped_units, Values values = &Reference::Tensor::weights) {
    auto const look = [&](auto weights) {
      for (auto const& entry : weights.layout().entries()) {
        for (std::size_t i = 0; double const wanted : expected.tensors[entry.id.index].*values)
          check_near(float{weights[entry.id].data()[i++]}, wanted, script_.is_bf16 ? 5e-3 : 1e-4);
      }
    };
    fsdp_.forward({}, {}, [&](auto root) {
      look(root);
      for (std::size_t unit = 1; unit < script_.units; ++unit) {
        if ((skipped_units >> unit & 1U) == 0) fsdp_.forward({unit}, {}, look);
      }
    });
  }

  /// What a step must not read is filled with NaN.
  template <class Gradients>
  void write_gradients(MicroBatchPlan const& batch, Gradients gradients) {
    float const scale =
        (script_.scaler_on >= 0 ? *scaler_.scale() : 1) * (script_.gives_sums ? batch.weight : 1);
    for (auto const& entry : gradients.layout().entries()) {
      std::size_t const t = entry.id.index;
      bool const is_unused = (batch.unused >> t & 1U) != 0;
      if (is_unused) fsdp_.mark_unused(entry.id, {});
      bool const is_read = batch.weight != 0 && !is_unused && !expected.tensors[t].is_frozen;
      for (Index i = 0; i < entry.range.size(); ++i) {
        gradients[entry.id].data()[i] =
            static_cast<Param>(!is_read          ? NAN
                               : batch.overflows ? INFINITY
                                                 : scale * gradient_of(batch.number, t, i));
      }
    }
  }

  void backward(MicroBatchPlan const& batch, unsigned skipped_units) {
    float const loss = loss_of(batch.number) * (script_.gives_sums ? batch.weight : 1);
    if (script_.announces || batch.weight == 0)
      fsdp_.begin_backward_pass({batch.weight, &loss}, {});
    auto const give = [&](auto /*weights*/, auto gradients) { write_gradients(batch, gradients); };
    fsdp_.backward({}, {}, [&](auto weights, auto gradients) {
      for (std::size_t unit = script_.units - 1; unit > 0; --unit) {
        if ((skipped_units >> unit & 1U) == 0) fsdp_.backward({unit}, {}, give);
      }
      give(weights, gradients);
    });
  }

  void passes(Action const& action) {
    auto const ranks = static_cast<std::size_t>(world_.size());
    sl::Scope const mode = action.is_odd ? fsdp_.no_sync() : sl::Scope{nullptr};
    for (std::size_t m = static_cast<std::size_t>(world_.rank());
         m / ranks * ranks < action.batches.size(); m += ranks) {
      if (m >= action.batches.size() && action.mask == 0) {
        fsdp_.idle(sl::Pass::forward, {});
        fsdp_.idle(sl::Pass::backward, {});
        continue;
      }
      MicroBatchPlan const batch = m < action.batches.size() ? action.batches[m] : MicroBatchPlan{};
      forward(action.mask);
      if (batch.weight != 0) *buffer() = static_cast<float>(batch.number);
      backward(batch, action.mask);
    }
    expected.passes(action, world_.size());
  }

  /// The root's backward runs at both ends of a pass that is not announced.
  void root_twice() {
    if (script_.units == 1) return;
    forward(0);
    for (std::size_t const unit : {std::size_t{0}, std::size_t{1}, std::size_t{0}}) {
      fsdp_.backward({unit}, {}, [&](auto /*weights*/, auto gradients) {
        write_gradients({0, 1, 0, false}, gradients);
      });
    }
    refused([&] { sl::step(*optimizers_.front(), sl::NoClip{}); });
    discard(true);
  }

  void step(Action const& action) {
    bool is_updated = false;
    for (std::size_t turn = 0; turn < action.turns.size(); ++turn) {
      auto const has_work = [&](auto const& later) { return expected.has_work_for(later); };
      bool const has_work_left =
          std::ranges::any_of(std::span{action.turns}.subspan(turn), has_work);
      if (turn > 0 && !has_work_left) break;
      if (action.is_odd && turn + 1 == action.turns.size()) {
        forward(0);
        refused([&] { backward({0, 1, 0, false}, 0); });
        return discard(false);
      }
      std::vector<sl::Optimizer<>*> together;
      for (int const i : action.turns[turn])
        together.push_back(optimizers_[static_cast<std::size_t>(i)].get());
      sl::StepReport const report =
          sl::step(together, sl::ClipOptions{action.number, action.norm}).read();
      Reference::Report const wanted = expected.step(action.turns[turn], action);
      check_near(report.skipped ? 1 : 0, wanted.is_skipped ? 1 : 0, 0);
      check_near(report.total_weight, wanted.weight, 0);
      check_near(report.loss_scale, wanted.scale, 0);
      if (script_.announces) check_near(report.loss, wanted.loss, 1e-6);
      if (!wanted.is_skipped) check_near(report.grad_norm, wanted.norm, 1e-5);
      is_updated |= !wanted.is_skipped;
    }
    expected.clear(false);
    if (!is_updated) return;
    ema_.update();
    expected.blend();
  }

  void discard(bool undoes) {
    std::vector<sl::Optimizer<>*> all;
    for (auto const& optimizer : optimizers_) all.push_back(optimizer.get());
    sl::discard(all);
    expected.clear(undoes);
  }

  void freeze(unsigned mask) {
    fsdp_.set_frozen(
        [&](sl::TensorInfo const& tensor) { return (mask >> number_of(tensor) & 1U) != 0; });
    for (std::size_t t = 0; t < expected.tensors.size(); ++t)
      expected.tensors[t].is_frozen = (mask >> t & 1U) != 0;
  }

  /// As an optimizer of the caller's own would.
  void write(Action const& action) {
    check_shards();
    for (sl::Parameter const& parameter : fsdp_.parameters()) {
      for (float& weight : std::span{static_cast<float*>(parameter.master.data),
                                     static_cast<std::size_t>(parameter.master.part.size())})
        weight += static_cast<float>(action.number);
    }
    for (Reference::Tensor& tensor : expected.tensors) {
      for (double& weight : tensor.weights) weight += action.number;
    }
    if (!action.is_odd) fsdp_.end_write({});
    if (action.is_odd && script_.is_bf16) refused([&] { forward(0); });
    forward(0);
    if (!expected.has_gradients) return;
    refused([&] { backward({0, 1, 0, false}, 0); });
    fsdp_.clear_gradients({});
    expected.clear(false);
  }

  sl::Group<> world_;
  Script const& script_;
  sl::FullySharded<sl::MixedPrecision<Param>> fsdp_;
  sl::LossScaler<> scaler_;
  sl::Ema<> ema_;
  std::vector<std::unique_ptr<sl::Optimizer<>>> optimizers_;
};

}  // namespace test
