#include <shardlib/checkpoint/export.hpp>
#include <shardlib/train/checkpoints.hpp>
#include <shardlib/train/json_lines.hpp>
#include <shardlib/train/progress.hpp>
#include <shardlib/train/validation.hpp>

#include <algorithm>
#include <iostream>
#include <limits>
#include <optional>
#include <vector>

#include "common/program.hpp"
#include "common/run_record.hpp"
#include "lm/app/summary.hpp"
#include "lm/train/loop.hpp"
#include "lm/train/origin.hpp"
#include "lm/train/sampling.hpp"

namespace lm {
namespace {

class Run final : sl::TrainerCallback {
 public:
  Run(Job const& job, Learner& learner, sl::AnyGroup const& world)
      : job_{job},
        options_{job.options},
        learner_{learner},
        world_{world},
        storage_(options_.learner.samples * (options_.learner.positions + 1)),
        held_out_{std::min(job.dataset.held_out_samples(), options_.evaluation_samples)},
        sampler_{job.dataset.training_samples(),
                 {options_.learner.samples, options_.data.shuffles, options_.learner.seed,
                  sl::Remainder::run_on, /*accepts_other_order=*/true}},
        trainer_{learner.trainer(
            sampler_,
            {[this](auto const& batch) { return forward(batch); },
             [this](auto const& batch) { learner_.backward(batch.loss_scale, batch.work); }},
            options_.trainer)} {}

  void from_start_to_end() {
    if (mapping_) trainer_->store_as(mapping_);
    add_callbacks();
    bool const has_resumed = resume();
    // The outputs are tried first, so that a run is not lost at its end.
    if (!options_.export_folder.empty())
      sl::check_export_folder(world_, options_.export_folder, weights(), export_options());

    if (!has_resumed && !options_.learner.init.empty()) load_first_weights();
    open_log(has_resumed);
    introduce();
    auto const trace = options_.trace.empty() ? nullptr : learner_.trace(options_.trace);
    Index const steps = take_steps();
    if (reports()) print_ending(*trainer_, skipped_, steps);
    examples::LateFailure failure;
    if (trace) failure.finish_trace(*trace, reports());
    if (log_) failure.attempt([&] { log_->close(); });
    if (!trainer_->was_interrupted()) finish();
    failure.raise(world_.host());
  }

 private:
  [[nodiscard]] bool reports() const { return world_.rank() == 0; }

  sl::State weights_as(Architecture::Mapping const& mapping) {
    return mapping ? sl::mapped(learner_.weights(), mapping) : learner_.weights();
  }

  /// As they are published.
  sl::State weights() { return weights_as(mapping_); }

  /// A checkpoint's weights can start a new run too.
  void load_first_weights() {
    auto const name_of = [this](std::string const& stored) {
      return is_run_state(stored) ? std::nullopt : job_.model.weight_name(stored);
    };
    loading_init([&] {
      sl::TensorFiles const files = sl::open_tensor_files(world_, options_.learner.init);
      sl::load(world_, files, weights_as(job_.model.mapping_to(files)), {.rename = name_of});
    });
  }

  Index take_steps() {
    try {
      return std::ssize(trainer_->train(sl::Training::endless, 1, options_.steps));
    } catch (sl::ShapeError const& error) {
      if (!has_overflowed_ || !checkpoints_ || trainer_->step() == 0) throw;
      checkpoints_->train_end(*trainer_);
      throw sl::ShapeError(error.message(), " Step ", trainer_->step(),
                           " is saved, and --resume goes on from it.");
    }
  }

  /// Collective.
  bool find_overflow() {
    if (options_.learner.expert_capacity == 0) return false;
    int const own = learner_.overflow().empty() ? 0 : 1;
    has_overflowed_ = std::ranges::max(world_.host().all_gather("an overflow", own)) != 0;
    return has_overflowed_;
  }

  /// Collective. It throws on every rank.
  void report_overflow() const {
    world_.host().together("the experts' capacity", [&] {
      if (learner_.overflow().empty()) return;
      throw sl::ShapeError(learner_.overflow(), " Here, raise --expert-capacity or leave it out.");
    });
  }

  void finish() {
    // The last update may have spoilt the weights, which matters if they are to replace others.
    bool const replaces =
        world_.host()
            .all_gather("the export", examples::has_export(options_.export_folder) ? 1 : 0)
            .front() != 0;
    if (!replaces) export_weights();
    double const loss = held_out_ > 0 ? trainer_->evaluate(held_out_, held_out_forward()) : 0;
    if (replaces) {
      examples::require_fit_to_export(world_.host(), loss + trainer_->report().loss,
                                      options_.export_folder);
      export_weights();
    }
    if (find_overflow()) report_overflow();
    if (reports()) print_held_out_loss(job_, held_out_, loss);
    std::vector<Token> const tokens = sample(job_, learner_);
    if (reports()) print_sample(job_, tokens);
  }

  [[nodiscard]] sl::ExportOptions export_options() const {
    return {.files = files_,
            .nested_files = job_.model_files.nested_files,
            .replaces_other_model = options_.overwrites,
            .max_file_bytes = options_.max_file_bytes};
  }

  /// Its dropout depends on nothing but the seed, the step and the micro-batch.
  sl::MicroBatch forward(sl::Batch const& drawn) {
    Batch batch = job_.dataset.read(drawn.samples, 0, storage_);
    batch.key = sl::RandomKey{options_.learner.seed, "dropout"}.fork(drawn.step).fork(drawn.number);
    return learner_.forward(batch, options_.dropout, drawn.work);
  }

  sl::Forward held_out_forward() {
    return [this](sl::Batch const& drawn) {
      return learner_.forward(
          job_.dataset.read(drawn.samples, job_.dataset.training_samples(), storage_), 0,
          drawn.work);
    };
  }

  /// An error here gives the step's gradients and samples back.
  void step_begin(sl::Training& /*training*/) override {
    if (find_overflow()) report_overflow();
  }

  /// It follows the validation, and comes before all that would use its loss.
  void step_end(sl::Training& training) override {
    skipped_ += training.report().skipped ? 1 : 0;
    if (!training.validation_loss() || !find_overflow()) return;
    training.set_validation_loss(std::numeric_limits<double>::quiet_NaN());
    if (log_) log_->step_end(training);
    report_overflow();
  }

  /// It does more than count only after a validation, which has its own pause.
  [[nodiscard]] Index next_pause(Index /*step*/) const override { return sl::Training::endless; }

  void add_callbacks() {
    trainer_->add(*this);
    trainer_->add(progress_);
    if (options_.evaluate_every > 0) {
      if (held_out_ == 0)
        throw sl::UsageError("--eval-every needs held-out samples. Raise --held-out.");
      trainer_->add(validation_.emplace(held_out_, held_out_forward(), options_.evaluate_every));
    }
    if (options_.patience > 0)
      trainer_->add(early_stopping_.emplace(sl::EarlyStoppingOptions{options_.patience}));
    if (options_.checkpoint_folder.empty()) return;
    inherit_files();
    sl::CheckpointOptions saving = options_.checkpoints;
    saving.saving.files = files_;
    trainer_->add(checkpoints_.emplace(world_, options_.checkpoint_folder, saving));
    trainer_->keep(sl::prefixed(
        run_prefix, {sl::value("heads", heads_), sl::value("data_order", data_order_)}));
    trainer_->keep(record_.state());
  }

  void inherit_files() {
    if (!options_.resumes) return;
    sl::RunFolder folder{world_, options_.checkpoint_folder};
    std::optional<Index> const newest = folder.newest();
    if (!newest) return;
    resuming([&] {
      world_.host().together("the model's files",
                             [&] { files_ = files_after_resume(job_, folder.path_of(*newest)); });
    });
  }

  bool resume() {
    if (!checkpoints_) return false;
    auto& folder = checkpoints_->folder();
    std::optional<Index> const newest = folder.newest();
    std::string const path = folder.path_of(newest.value_or(0));
    if (newest && !options_.resumes) {
      throw sl::UsageError('\'' + path,
                           "' is from an earlier run. Add --resume to go on from it, or give "
                           "--checkpoint another folder.");
    }
    if (newest) resume_from(path);
    // A folder that some rank cannot write in should not be found out at the first save.
    if (trainer_->step() < options_.steps &&
        !(early_stopping_ && early_stopping_->has_given_up())) {
      folder.hold();
      sl::check_export_folder(world_, options_.checkpoint_folder);
    }
    return newest.has_value();
  }

  void resume_from(std::string const& path) {
    resuming([&] {
      record_.resume(*trainer_, path, options_.checkpoints.view.value_or(sl::ViewKind::sharded),
                     options_.allows_new_data, [&] { require_same_run(path); });
    });
    if (reports() && trainer_->step() > options_.steps)
      std::cout << "note: that is already past --steps.\n";
  }

  void require_same_run(std::string const& path) {
    if (heads_ != job_.model.sizes().heads) {
      throw sl::UsageError('\'' + path, "' has ", heads_, " heads, but this model has ",
                           job_.model.sizes().heads, ". Resume with the model's own flags.");
    }
    world_.host().together("the model's config",
                           [&] { require_same_arithmetic(job_.model, path); });
    std::string const earlier_order = std::exchange(data_order_, describe_data_order(job_));
    if (earlier_order != data_order_ && !options_.allows_new_data)
      examples::RunRecord::refuse_new_data(path, earlier_order, data_order_);
  }

  void open_log(bool has_resumed) {
    if (options_.log.empty()) return;
    if (reports() && !options_.export_folder.empty() &&
        options_.log.parent_path() == options_.export_folder) {
      create_directories(options_.export_folder);
    }
    try {
      trainer_->add(log_.emplace(world_, options_.log, has_resumed));
    } catch (sl::FileError const& error) {
      throw sl::FileError(error.message(), " See --log.");
    }
  }

  void introduce() const {
    auto const memory = world_.host().all_gather("memory", learner_.footprint());
    if (!reports()) return;
    print_job(job_, world_.size());
    print_memory(job_, memory);
  }

  void export_weights() {
    if (options_.export_folder.empty()) return;
    trainer_->with_averaged_weights(
        [&] { sl::export_weights(world_, options_.export_folder, weights(), export_options()); });
    if (reports())
      std::cout << "exported to " << sl::printable(options_.export_folder.c_str()) << '\n';
  }

  Job const& job_;
  Options const& options_;
  Learner& learner_;
  sl::AnyGroup world_;
  /// For one micro-batch.
  std::vector<Token> storage_;
  Index held_out_;
  sl::Sampler sampler_;
  std::unique_ptr<sl::Training> trainer_;
  sl::Progress progress_;
  std::optional<sl::Validation> validation_;
  std::optional<sl::EarlyStopping> early_stopping_;
  std::optional<sl::Checkpoints> checkpoints_;
  std::optional<sl::JsonLines> log_;
  Architecture::Mapping mapping_ = job_.model.mapping();
  sl::SideFiles files_ = job_.model_files.files;
  Index skipped_ = 0;
  bool has_overflowed_ = false;
  // Checkpoints keep these. The heads are the one size that no tensor's shape shows.
  int heads_ = job_.model.sizes().heads;
  std::string data_order_ = describe_data_order(job_);
  examples::RunRecord record_{describe_data(job_), options_.settings};
};

}  // namespace

void train(Job job, sl::AnyGroup const& world, MakeLearner const& make_learner) {
  // Under a launcher, each rank has had a command line and files of its own.
  world.host().agree("the flags", describe_flags(job));
  if (job.model.splits_tensors()) settle_grains(job.options, job.model, world);
  Run{job, *make_learner(job.options.learner), world}.from_start_to_end();
}

}  // namespace lm
