#pragma once

#include <shardlib/checkpoint/save.hpp>
#include <shardlib/core/scope.hpp>
#include <shardlib/train/callback.hpp>
#include <shardlib/train/optional_state.hpp>
#include <shardlib/train/options.hpp>
#include <shardlib/train/sampler.hpp>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <limits>
#include <optional>
#include <vector>

namespace shardlib {
namespace detail {

/// The name under which checkpoints keep the validation loss. It is NaN between validations.
inline constexpr char const* validation_loss_name = "trainer.validation_loss";

}  // namespace detail

template <class Place>
class Trainer;

/// A `Trainer` of any placement: its loop, and what callbacks see. The host waits once a step, for
/// the report.
class Training {
 public:
  /// For `epochs`, when only `max_steps` or a callback is to end the run.
  static constexpr Index endless = std::numeric_limits<Index>::max();

  Training(Training const&) = delete;
  Training& operator=(Training const&) = delete;
  virtual ~Training() = default;

  /// The callback must outlive the trainer's use.
  void add(TrainerCallback& callback) {
    auto const place =
        std::ranges::upper_bound(callbacks_, callback.order(), {}, &TrainerCallback::order);
    callbacks_.insert(place, &callback);
  }

  /// Adds to what is saved and loaded. What `state` refers to must outlive the trainer's use.
  void keep(State const& state) { kept_.add(state); }

  /// Collective. Trains until `epochs` or `max_steps` in all, counting those before a resume, and
  /// returns `losses()`. `steps_per_epoch` cuts each epoch short. A skipped step counts as a step,
  /// but does not advance the schedule.
  std::vector<double> const& train(Index epochs = 1, Index log_interval = 10,
                                   std::optional<Index> max_steps = {},
                                   std::optional<Index> steps_per_epoch = {}) {
    limits_ = {epochs, log_interval, max_steps, steps_per_epoch};
    prepare();
    Scope const listening =
        options_.stop_signals != nullptr ? options_.stop_signals->listen() : Scope{nullptr};
    notify(&TrainerCallback::train_begin);
    while (sampler_->epoch() < epochs && has_steps_left() && !agree_on_stopping()) run_epoch();
    notify(&TrainerCallback::train_end);
    return losses_;
  }

  /// Collective. The weighted mean loss over samples 0 to `samples` - 1, each counted once, and
  /// with the averaged weights if there are any. It is the same on any number of ranks.
  double evaluate(Index samples, Forward const& forward) {
    Sampler order{samples, {.micro_batch = sampler_->options().micro_batch, .shuffle = false}};
    Totals sum{0, 0};
    with_averaged_weights([&] {
      Index const rounds = order.begin_step(samples, group_.size());
      for (Index round = 0; round < rounds; ++round) {
        Totals const own = evaluate(own_batch(order, round), forward);
        for (Totals const& part : group_.host().all_gather("the losses of an evaluation", own)) {
          sum = {sum.weight + part.weight, sum.loss + part.loss};
        }
      }
    });
    return sum.weight == 0 ? not_a_number : sum.loss / sum.weight;
  }

  /// Collective. Runs `work` with the averaged weights in the model, or with its own if there are
  /// none.
  virtual void with_averaged_weights(detail::Callback<void()> work) = 0;

  /// All that a run needs to go on: the model, the optimizers, the scaler, the average, the
  /// sampler, the step, the callbacks' state and what was given to `keep`.
  [[nodiscard]] State state(ViewKind view = ViewKind::sharded) {
    State all{tensors(),
              sampler_->state(),
              value("trainer.step", step_),
              value("trainer.step_in_epoch", step_in_epoch_),
              value(detail::validation_loss_name, saved_validation_),
              kept_};
    for (TrainerCallback* const callback : callbacks_)
      all.add(prefixed("callback.", callback->state()));
    return detail::viewed(std::move(all), {view});
  }

  /// Collective. Writes `state(view)` as `shardlib::save` does, and returns when that is done.
  void save(std::filesystem::path const& folder, ViewKind view = ViewKind::sharded,
            SaveOptions const& options = {}) {
    shardlib::save(group_, folder, state(view), options);
  }

  /// Collective. Only a local view must be named. Callbacks and the loss scaler may come and go
  /// between runs; anything else that is missing or unexpected is an error.
  void load(std::filesystem::path const& folder, ViewKind view = ViewKind::sharded) {
    detail::load_with_optional(group_, folder, state(view), {"callback.", "loss_scaler."});
  }

  // What callbacks may ask. Unless it is about a batch, it is the same on every rank.

  /// The model's, with the stream that the passes are queued on.
  [[nodiscard]] AnyGroup const& group() const { return group_; }
  /// Steps so far, skipped ones and those before a resume included. It is the same on every rank.
  [[nodiscard]] Index step() const { return step_; }
  /// The running one, from 0.
  [[nodiscard]] Index epoch() const { return epoch_; }
  /// The step at which this call of `train` is to end, if that is known.
  [[nodiscard]] std::optional<Index> last_step() const {
    std::optional<Index> const& by_epochs = end_of_epochs_;
    if (!by_epochs || !limits_.max_steps) return by_epochs ? by_epochs : limits_.max_steps;
    return std::min(*by_epochs, *limits_.max_steps);
  }
  /// Whether `step()` is a multiple of the `log_interval` that `train` was given.
  [[nodiscard]] bool is_log_step() const { return step_ % limits_.log_interval == 0; }

  /// Of the last step, on the host. It is the same on every rank, and the next step overwrites it.
  [[nodiscard]] StepReport const& report() const { return report_; }
  /// e to the last step's loss, and at most e^20.
  [[nodiscard]] double perplexity() const { return std::exp(std::min(report_.loss, 20.0)); }
  /// One for each step that this object has taken.
  [[nodiscard]] std::vector<double> const& losses() const { return losses_; }

  /// In the batch hooks.
  [[nodiscard]] Batch const& batch() const { return batch_; }
  /// In `batch_end`: the loss as forward gave it. The host waits for it.
  [[nodiscard]] float batch_loss() { return read(micro_batch_.loss); }

  /// What has been set since the last update.
  [[nodiscard]] std::optional<double> validation_loss() const { return validation_; }
  /// For later callbacks and for checkpoints. It is not collective, so every rank sets the same.
  void set_validation_loss(double loss) { validation_ = saved_validation_ = loss; }

  /// On any rank. All stop after this step, and `epoch_end` and `train_end` still run.
  void request_stop() { wish_ = std::max(wish_, Stop::requested); }
  /// Whether a request, or a signal, has ended this call of `train`.
  [[nodiscard]] bool was_stopped() const { return stop_ != Stop::none; }
  /// Whether it was a signal, on any rank.
  [[nodiscard]] bool was_interrupted() const { return stop_ == Stop::signalled; }

 private:
  template <class>
  friend class Trainer;

  Training(AnyGroup group, Sampler& sampler, Passes passes, TrainerOptions options)
      : group_{std::move(group)},
        sampler_{&sampler},
        passes_{std::move(passes)},
        options_{std::move(options)} {}

  [[nodiscard]] TrainerOptions const& options() const { return options_; }

  // What needs the placement.
  virtual State tensors() = 0;
  virtual void idle(Pass pass) = 0;
  virtual void begin_backward(MicroBatch const& batch) = 0;
  virtual Scope no_sync() = 0;
  virtual float const* loss_scale() = 0;
  /// Zero for null.
  virtual float read(float const* loss) = 0;
  [[nodiscard]] virtual bool gives_sums() const = 0;
  [[nodiscard]] virtual bool has_own_schedule() const = 0;
  virtual void set_rates(detail::Callback<double(double)> rate) = 0;
  /// Returns the optimizer's last report.
  virtual StepReport begin_run() = 0;
  virtual StepReport update() = 0;
  [[nodiscard]] virtual std::optional<HostChannel> other_stages() const = 0;

  enum class Stop : std::uint8_t { none, requested, signalled };

  struct Limits {
    Index epochs = 1;
    Index log_interval = 1;
    std::optional<Index> max_steps{};
    std::optional<Index> steps_per_epoch{};
  };

  static constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

  [[nodiscard]] Index global_batch() const {
    if (options_.global_batch > 0) return options_.global_batch;
    return options_.accumulation * sampler_->options().micro_batch * group_.size();
  }

  [[nodiscard]] bool has_steps_left() const { return step_ < limits_.max_steps.value_or(endless); }

  static Index times(Index epochs, Index steps) {
    return steps * std::min(epochs, Shape::max_elements / steps);
  }

  /// Counted on from here, since earlier steps may have been of another size.
  [[nodiscard]] std::optional<Index> find_end_of_epochs() const {
    if (limits_.epochs == endless) return std::nullopt;
    auto const until = [&](Index epoch) { return sampler_->steps_until(epoch, global_batch()); };
    std::optional<Index> const uncut = until(limits_.epochs);
    if (!limits_.steps_per_epoch) return uncut ? std::optional{step_ + *uncut} : std::nullopt;
    Index const epoch = sampler_->epoch();
    if (epoch >= limits_.epochs) return step_;
    Index const most = *limits_.steps_per_epoch;
    Index const now = until(epoch + 1).value_or(endless);
    Index const later =
        std::clamp<Index>(uncut ? until(epoch + 2).value_or(0) - now : most, 1, most);
    return step_ + std::min(now, std::max<Index>(most - step_in_epoch_, 1)) +
           times(limits_.epochs - epoch - 1, later);
  }

  void prepare() {
    constexpr std::string_view what = "the options of a trainer";
    std::string description;
    group_.host().together(what, [&] {
      check_options();
      end_of_epochs_ = find_end_of_epochs();
      schedule_ = detail::schedule_for(
          options_, has_own_schedule(),
          limits_.max_steps.value_or(end_of_epochs_.value_or(times(limits_.epochs, 10000))));
      description = describe();
    });
    group_.host().agree(what, description);
    report_ = begin_run();
    epoch_ = sampler_->epoch();
    wish_ = stop_ = Stop::none;
  }

  void check_options() const {
    auto const require = [](char const* name, Index value, Index least) {
      if (value < least) throw UsageError(name, " is ", value, ". Use ", least, " or more.");
    };
    require("epochs", limits_.epochs, 0);
    require("log_interval", limits_.log_interval, 1);
    require("max_steps", limits_.max_steps.value_or(0), 0);
    require("steps_per_epoch", limits_.steps_per_epoch.value_or(1), 1);
    require("accumulation", options_.accumulation, 1);
    require("global_batch", options_.global_batch, 0);
    if (options_.global_batch > 0 && options_.accumulation > 1) {
      throw UsageError("global_batch and accumulation both set the size of a step. Give one.");
    }
    if (!passes_.forward || !passes_.backward) throw UsageError("a pass is missing. Give both.");
    options_.clip.validate();
  }

  [[nodiscard]] std::string describe() const {
    SamplerOptions const& data = sampler_->options();
    std::string text = detail::concat(
        "epochs ", limits_.epochs, "\nmax_steps ", limits_.max_steps.value_or(-1),
        "\nsteps_per_epoch ", limits_.steps_per_epoch.value_or(-1), "\nsamples ",
        sampler_->samples().value_or(-1), "\nsamples in a step ", global_batch(), "\nmicro_batch ",
        data.micro_batch, "\nshuffle ", data.shuffle, "\nthe sampler's seed ", data.seed,
        "\nremainder ", static_cast<int>(data.remainder), "\nstep ", step_, " at sample ",
        sampler_->position(), " of epoch ", sampler_->epoch(), "\nno_sync ", options_.no_sync,
        "\nthe ", options_.clip.kind, " norm with max_norm ", options_.clip.max_norm,
        "\nerror_if_nonfinite ", options_.clip.error_if_nonfinite);
    for (Index const updates : {0, 1, 10, 1000, 100000}) {
      if (!schedule_ || updates >= last_step().value_or(1)) break;
      text +=
          detail::concat("\na schedule that gives ", schedule_(1, updates), " at step ", updates);
    }
    return text;
  }

  void run_epoch() {
    epoch_ = sampler_->epoch();
    notify(&TrainerCallback::epoch_begin);
    while (take_step() && !agree_on_stopping() && sampler_->epoch() == epoch_ && has_steps_left()) {
    }
    notify(&TrainerCallback::epoch_end);
  }

  /// False if data of unknown length turned out to have ended.
  bool take_step() {
    Index const rounds = sampler_->begin_step(global_batch(), group_.size());
    for (Index round = 0; round < rounds; ++round) {
      Scope const mode = options_.no_sync && round + 1 < rounds ? no_sync() : Scope{nullptr};
      accumulate(own_batch(*sampler_, round));
    }
    notify(&TrainerCallback::step_begin);
    if (schedule_) set_rates([&](double base) { return schedule_(base, report_.updates); });
    StepReport const report = update();
    bool const has_data = report.total_weight != 0 || sampler_->samples();
    if (!has_data && step_in_epoch_ == 0) {
      throw UsageError("epoch ", epoch_, " has no data: every forward pass gave a weight of 0.");
    }
    // The state is made ready for the next step before any callback can save it.
    bool const is_cut = !has_data || ++step_in_epoch_ >= limits_.steps_per_epoch.value_or(endless);
    if (is_cut && sampler_->epoch() == epoch_) sampler_->next_epoch();
    if (sampler_->epoch() != epoch_) step_in_epoch_ = 0;
    if (!has_data) return false;
    ++step_;
    report_ = report;
    losses_.push_back(report.loss);
    validation_.reset();
    saved_validation_ = not_a_number;
    notify(&TrainerCallback::step_end);
    return true;
  }

  [[nodiscard]] Batch own_batch(Sampler& sampler, Index round) const {
    return {sampler.batch(round, group_.rank()), step_, round * group_.size() + group_.rank()};
  }

  void accumulate(Batch const& own) {
    if (own.samples.empty()) {
      stand_in(Pass::forward);
      return stand_in(Pass::backward);
    }
    batch_ = own;
    batch_.loss_scale = loss_scale();
    notify(&TrainerCallback::batch_begin);
    micro_batch_ = passes_.forward(batch_);
    if (micro_batch_.weight == 0) {
      stand_in(Pass::backward);
    } else {
      begin_backward(micro_batch_);
      passes_.backward(batch_);
    }
    notify(&TrainerCallback::batch_end);
  }

  void stand_in(Pass pass) { passes_.idle ? passes_.idle(pass) : idle(pass); }

  Totals evaluate(Batch const& own, Forward const& forward) {
    if (own.samples.empty()) stand_in(Pass::forward);
    MicroBatch const result = own.samples.empty() ? MicroBatch{0} : forward(own);
    if (result.weight == 0) return {0, 0};
    return {result.weight, (gives_sums() ? 1.0 : result.weight) * read(result.loss)};
  }

  /// Collective.
  bool agree_on_stopping() {
    if (was_stopped()) return true;
    if (options_.stop_signals != nullptr && options_.stop_signals->received() != 0)
      wish_ = Stop::signalled;
    stop_ = std::ranges::max(group_.host().all_gather("whether to stop", wish_));
    if (auto const others = other_stages())
      stop_ = std::ranges::max(others->all_gather("whether to stop", stop_));
    return was_stopped();
  }

  void notify(void (TrainerCallback::*hook)(Training&)) {
    for (TrainerCallback* const callback : callbacks_) (callback->*hook)(*this);
  }

  AnyGroup group_;
  Sampler* sampler_;
  Passes passes_;
  TrainerOptions options_;
  std::vector<TrainerCallback*> callbacks_;
  State kept_;
  Limits limits_;
  std::optional<Index> end_of_epochs_;
  std::function<double(double, Index)> schedule_;

  Index step_ = 0;
  Index step_in_epoch_ = 0;
  Index epoch_ = 0;
  Batch batch_;
  MicroBatch micro_batch_;
  StepReport report_{};
  std::vector<double> losses_;
  std::optional<double> validation_;
  double saved_validation_ = not_a_number;
  Stop wish_ = Stop::none;
  Stop stop_ = Stop::none;
};

}  // namespace shardlib
