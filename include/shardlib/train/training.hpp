#pragma once

#include <shardlib/checkpoint/load.hpp>
#include <shardlib/checkpoint/save.hpp>
#include <shardlib/core/scope.hpp>
#include <shardlib/optim/late_report.hpp>
#include <shardlib/train/callback.hpp>
#include <shardlib/train/options.hpp>
#include <shardlib/train/sampler.hpp>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <functional>
#include <limits>
#include <optional>
#include <utility>
#include <vector>

// Note [Pauses]
// On a GPU the host queues a step's passes, waits for the report of the step before, gives that one
// its `step_end`, and only then queues the update. So the GPU always has work, a schedule on the
// host knows the count of updates, and no update follows a fault.
//
// At a pause the host instead waits for a step at once, and ranks agree through the host channel on
// stopping and on the next pause. All must pause after the same steps, without asking each other in
// between. They do so at the step that they have agreed on, at the end of an epoch or of the run,
// and by the verdict of the norm's exchange, which carries their votes.
//
// A rank listens for that verdict while the GPU updates, unless its passes `may_overlap`, it has
// had data and it wants no pause. If all have listened, a vote to pause or a skip makes that very
// step a pause. If some have run on, a vote makes the next step one. Passes that were queued are
// never taken back for a stop, since they may have read a stream of data or updated tables.

namespace shardlib {
namespace detail {

/// The name under which checkpoints keep the validation loss. It is NaN between validations.
inline constexpr char const* validation_loss_name = "trainer.validation_loss";

class StageLoop;

}  // namespace detail

template <class Place>
class Trainer;

/// A `Trainer` of any placement: its loop, and what callbacks see. On a GPU it reads each step's
/// report while the next step runs, unless a callback needs a pause: see `TrainerCallback`.
class Training {
 public:
  /// The `epochs` of a run that only `max_steps` or a callback is to end.
  static constexpr Index endless = std::numeric_limits<Index>::max();
  Training(Training const&) = delete;
  Training& operator=(Training const&) = delete;
  virtual ~Training() = default;

  /// The callback must outlive the trainer's use.
  void add(TrainerCallback& callback);

  /// Adds to what is saved and loaded. What `state` refers to must outlive the trainer's use.
  void keep(State const& state) { kept_.add(state); }

  /// Saves and loads the model, with its moments and averages, as `mapped` would under these rules.
  /// Call it before any load. A mapped model has no flat form, so a local view is then a sharded
  /// one.
  void store_as(std::function<void(Listing&)> mapping) { mapping_ = std::move(mapping); }

  /// Collective. Trains until `epochs` or `max_steps` in all, counting those before a resume, and
  /// returns `losses()`. `steps_per_epoch` cuts each epoch short. A skipped step counts as a step,
  /// but does not advance the schedule.
  std::vector<double> const& train(Index epochs = 1, Index log_interval = 10,
                                   std::optional<Index> max_steps = {},
                                   std::optional<Index> steps_per_epoch = {});

  /// Collective. The weighted mean loss over samples 0 to `samples` - 1, each counted once, and
  /// with the averaged weights if there are any. It is the same on any number of ranks, and on
  /// every stage. `forward` runs one stage at a time if the trainer's own passes do.
  double evaluate(Index samples, Forward const& forward);

  /// Collective. Runs `work` with the averaged weights in the model, or with its own if there are
  /// none.
  virtual void with_averaged_weights(Callback<void()> work) = 0;

  /// All that a run needs to go on: the model, the optimizers and what they train, the scaler, the
  /// average, the sampler, the step, the callbacks' state and what was given to `keep`. Unless a
  /// view is named, it is the model's own choice, which is sharded by default.
  [[nodiscard]] State state(std::optional<ViewKind> view = {});

  /// Collective. Writes `state(view)` as `shardlib::save` does, and returns when that is done.
  void save(std::filesystem::path const& folder, std::optional<ViewKind> view = {},
            SaveOptions const& options = {});

  /// Collective. Only a local view must be named. Callbacks and the loss scaler may come and go
  /// between runs; anything else that is missing or unexpected is an error.
  void load(std::filesystem::path const& folder, std::optional<ViewKind> view = {});

  // What callbacks may ask. Unless it is about a batch, it is the same on every rank.

  /// The model's group, with the stream that the passes are queued on.
  [[nodiscard]] AnyGroup const& group() const { return group_; }
  /// The model's `data_group()`, whose ranks each take their own micro-batches.
  [[nodiscard]] AnyGroup const& data_group() const { return data_group_; }
  /// Steps so far, skipped ones and those before a resume included. It is the same on every rank.
  [[nodiscard]] Index step() const { return step_; }
  /// The running epoch, from 0.
  [[nodiscard]] Index epoch() const { return epoch_; }
  /// The step at which this call of `train` is to end, if that is known.
  [[nodiscard]] std::optional<Index> last_step() const;
  /// Whether this trainer has loaded a checkpoint, and taken no step since.
  [[nodiscard]] bool has_just_resumed() const { return !loaded_.empty(); }
  /// Whether `step()` is a multiple of the `log_interval` that `train` was given.
  [[nodiscard]] bool is_log_step() const { return step_ % limits_.log_interval == 0; }

  /// The last step's report, on the host. It is the same on every rank, and the next step
  /// overwrites it. In a pass or a batch hook, the host may wait for it.
  [[nodiscard]] StepReport const& report() const;
  /// e to the last step's loss, and at most e^20.
  [[nodiscard]] double perplexity() const { return std::exp(std::min(report().loss, 20.0)); }
  /// The loss of each step that this object has taken.
  [[nodiscard]] std::vector<double> const& losses() const;

  /// The micro-batch that the batch hooks are about.
  [[nodiscard]] Batch const& batch() const { return batch_; }
  /// The loss that forward gave, for `batch_end`. The host waits for it.
  [[nodiscard]] float batch_loss() { return read(micro_batch_.loss); }

  /// The validation loss, if one has been set since the last update.
  [[nodiscard]] std::optional<double> validation_loss() const {
    return lag_ == Lag::none || lag_ == Lag::ending ? validation_ : std::nullopt;
  }
  /// Tells later callbacks and checkpoints the loss. It is not collective, so every rank sets the
  /// same.
  void set_validation_loss(double loss);

  /// Any rank may call it. All stop after this step, and `epoch_end` and `train_end` still run.
  /// If passes `may_overlap`, a request that only some ranks make may stop all a step later.
  void request_stop() { wish_ = std::max(wish_, Stop::requested); }
  /// Whether this rank has called `request_stop` in this call of `train`.
  [[nodiscard]] bool is_stop_requested() const { return wish_ == Stop::requested; }
  /// Whether a request, or a signal, has ended this call of `train`.
  [[nodiscard]] bool was_stopped() const { return stop_ != Stop::none; }
  /// Whether a signal to any rank has ended it.
  [[nodiscard]] bool was_interrupted() const { return stop_ == Stop::signalled; }

 private:
  template <class>
  friend class Trainer;

  Training(std::pair<AnyGroup, AnyGroup> groups, Sampler& sampler, Passes passes,
           TrainerOptions options)
      : group_{std::move(groups.first)},
        data_group_{std::move(groups.second)},
        sampler_{&sampler},
        passes_{std::move(passes)},
        options_{std::move(options)} {}

  [[nodiscard]] TrainerOptions const& options() const { return options_; }

  // What needs the placement.
  /// The state of the model, its optimizers and what they train, except for what `kept` has.
  virtual State tensors(State const& kept) = 0;
  [[nodiscard]] virtual ViewKind own_view() const = 0;
  /// It is null for a model of one stage.
  [[nodiscard]] virtual detail::StageLoop* stage_loop() const = 0;
  [[nodiscard]] virtual bool has_experts() const = 0;
  virtual void idle(int stage, Pass pass) = 0;
  virtual void begin_backward(int stage, MicroBatch const& batch) = 0;
  [[nodiscard]] virtual Index backward_passes() const = 0;
  virtual void discard() = 0;
  virtual Scope no_sync() = 0;
  virtual float const* loss_scale() = 0;
  /// Waits for a loss. It is zero for null.
  virtual float read(float const* loss) = 0;
  [[nodiscard]] virtual bool gives_sums() const = 0;
  [[nodiscard]] virtual bool has_own_schedule() const = 0;
  /// Scales the rates that the optimizers have, and is not their state.
  virtual void schedule(Callback<double(double)> rate) = 0;
  /// Returns the optimizer's last report.
  virtual StepReport begin_run() = 0;
  /// Collective. Queues the update, whose exchange carries the votes.
  virtual void update(detail::Votes own) = 0;
  /// These wait for the last step's norm and for its update, and not for what has been queued
  /// since.
  /// @{
  [[nodiscard]] virtual detail::StepVerdict verdict() const = 0;
  [[nodiscard]] virtual detail::StepOutcome const& outcome() const = 0;
  /// @}
  /// Whether work is queued, and the votes reach all ranks.
  [[nodiscard]] virtual bool can_run_on() const = 0;
  [[nodiscard]] virtual std::optional<HostChannel> other_stages() const = 0;

  enum class Stop : std::uint8_t { none, requested, signalled };
  /// How far the host is behind with the last step that it has counted: its report is `unread`, or
  /// is `read` and its `step_end` has yet to come, or that is `ending` it late now.
  enum class Lag : std::uint8_t { none, unread, read, ending };

  struct Limits {
    Index epochs = 1;
    Index log_interval = 1;
    std::optional<Index> max_steps{};
    std::optional<Index> steps_per_epoch{};
  };

  static constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();
  [[nodiscard]] Index global_batch() const;

  [[nodiscard]] bool has_steps_left() const { return step_ < limits_.max_steps.value_or(endless); }

  static Index times(Index epochs, Index steps) {
    return steps * std::min(epochs, Shape::max_elements / steps);
  }

  /// Counts on from the present step, since earlier steps may have been of another size.
  [[nodiscard]] std::optional<Index> find_end_of_epochs() const;
  void prepare();
  /// Collective. Gives callbacks that came after a load their state.
  void load_late_callbacks();
  void check_options() const;
  [[nodiscard]] std::string describe() const;
  void run_epoch();

  /// Returns false if data of unknown length turned out to have ended.
  bool take_step();
  /// Collective. Queues the update, and returns whether a pause follows. See Note [Pauses].
  bool update_and_decide();
  /// Waits for a report that is unread, and takes it in unless the step had a fault.
  void read_report() const;
  /// Takes the report in, and tells the callbacks, which find the lag as `meanwhile`.
  void end_step(Lag meanwhile);
  /// Ends a step that the host has run on from, or throws its fault.
  void catch_up();
  void require_on_time(std::string_view call) const;

  [[nodiscard]] Batch own_batch(Sampler& sampler, Index round) const {
    return {sampler.batch(round, data_group_.rank()), step_,
            round * data_group_.size() + data_group_.rank()};
  }

  /// If it throws, the step's gradients and samples are given back, so that `train` can be called
  /// again.
  void run_passes();
  void run_rounds(Index rounds);
  void run_stages(Index rounds, detail::StageLoop& stages);

  /// Makes a batch the one that passes and hooks get.
  void take_up(Batch const& own);
  void notify_of_batch(void (TrainerCallback::*hook)(Training&));

  /// These run the user's pass, or what stands in for it.
  /// @{
  MicroBatch run_forward(Batch const& own, Forward const& forward);
  void run_backward(Batch const& own, MicroBatch const& result);
  /// @}
  void stand_in(int stage, Pass pass);

  /// Collective over the data group. Adds a round's micro-batches in their order.
  void add_round(Totals& sum, MicroBatch const& own);

  [[nodiscard]] bool is_signalled() const {
    return options_.stop_signals != nullptr && options_.stop_signals->received() != 0;
  }
  /// Collective. It also settles the next pause.
  bool agree_on_stopping();
  void notify(void (TrainerCallback::*hook)(Training&));

  AnyGroup group_;
  AnyGroup data_group_;
  Sampler* sampler_;
  Passes passes_;
  TrainerOptions options_;
  std::vector<TrainerCallback*> callbacks_;
  State kept_;
  std::function<void(Listing&)> mapping_;
  /// The checkpoint that was loaded, until the next step, and the callbacks that have been added
  /// since.
  std::filesystem::path loaded_;
  std::vector<TrainerCallback*> late_callbacks_;
  Limits limits_;
  std::optional<Index> end_of_epochs_;
  std::function<double(double, Index)> schedule_;

  Index step_ = 0;
  Index step_in_epoch_ = 0;
  Index epoch_ = 0;
  Batch batch_;
  MicroBatch micro_batch_;
  // Asking for a report that is late reads it.
  mutable Lag lag_ = Lag::none;
  mutable StepReport report_{};
  mutable std::vector<double> losses_;
  std::optional<double> validation_;
  double saved_validation_ = not_a_number;
  Stop wish_ = Stop::none;
  Stop stop_ = Stop::none;
  Index next_pause_ = 0;
  /// A callback has been added since that was settled.
  bool has_new_callback_ = false;
  /// Some forward of this rank has given a weight in this step.
  bool has_own_data_ = false;
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/train/training.ipp>
#include <shardlib/train/training.steps.ipp>
#endif
