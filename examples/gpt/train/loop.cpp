#include <shardlib/checkpoint/export.hpp>
#include <shardlib/checkpoint/load.hpp>

#include <algorithm>
#include <cstdio>
#include <vector>

#include "gpt/app/progress.hpp"
#include "gpt/app/step_log.hpp"
#include "gpt/app/summary.hpp"
#include "gpt/data/rounds.hpp"
#include "gpt/train/checkpoints.hpp"
#include "gpt/train/loop.hpp"
#include "gpt/train/sampling.hpp"

namespace gpt {
namespace {

class Run {
 public:
  Run(Job const& job, Learner& learner, sl::AnyGroup const& world)
      : job_{job},
        options_{job.options},
        learner_{learner},
        world_{world},
        ranks_{world.host()},
        storage_(options_.learner.samples * (options_.learner.positions + 1)) {}

  void from_start_to_end() {
    // The outputs are tried first, so that a run is not lost at its end.
    if (!options_.export_folder.empty()) sl::check_export_folder(world_, options_.export_folder);
    Checkpoints checkpoints{job_, learner_, world_};
    load_start(checkpoints);
    if (reports() && options_.log.parent_path() == options_.export_folder &&
        !options_.export_folder.empty())
      create_directories(options_.export_folder);
    StepLog log{reports() ? options_.log : "", options_.checkpoints.resumes};
    introduce();
    take_steps(log, checkpoints);
    export_weights();
    evaluate();
    std::vector<Token> const tokens = sample(job_, learner_, reports());
    if (reports()) print_sample(job_, tokens);
    ranks_.together("the log", [&] { log.close(); });
  }

 private:
  [[nodiscard]] bool reports() const { return ranks_.rank() == 0; }

  [[nodiscard]] Rounds rounds_over(sl::Range samples) const {
    return {samples, options_.learner.samples, ranks_.size()};
  }

  void introduce() const {
    std::vector<Footprint> const memory = ranks_.all_gather("memory", learner_.footprint());
    if (!reports()) return;
    print_job(job_);
    print_memory(memory);
  }

  void load_start(Checkpoints& checkpoints) {
    if (auto const resumed = checkpoints.resume()) {
      position_ = *resumed;
    } else if (!options_.learner.init.empty()) {
      sl::load(world_, options_.learner.init, learner_.weights(), {.rename = name_in_model});
    }
  }

  void take_steps(StepLog& log, Checkpoints& checkpoints) {
    Index const first = position_.step;
    Progress progress{first, options_.steps, options_.global_batch * options_.learner.positions};
    Index skipped = 0;
    while (position_.step < options_.steps) {
      sl::StepReport const report = take_step();
      skipped += report.skipped ? 1 : 0;
      has_diverged_ = !sl::is_finite(report.loss);
      log.write(position_.step, report);
      if (reports()) progress.update(position_.step, report.loss);
      checkpoints.after_step(position_);
    }
    checkpoints.finish();
    if (reports()) print_skips(skipped, position_.step - first);
  }

  /// Its data and its dropout depend on nothing but the seed and the position.
  sl::StepReport take_step() {
    Rounds const rounds =
        rounds_over({position_.samples, position_.samples + options_.global_batch});
    sl::RandomKey const key = sl::RandomKey{options_.learner.seed, "dropout"}.fork(position_.step);
    position_ = {position_.step + 1, position_.samples + options_.global_batch};
    for (Index round = 0; round < rounds.count(); ++round) {
      Batch batch = job_.dataset.training(rounds.samples_of(round, ranks_.rank()), storage_);
      batch.key = key.fork(rounds.number(round, ranks_.rank()));
      learner_.accumulate(batch);
    }
    return learner_.step();
  }

  void export_weights() {
    if (options_.export_folder.empty()) return;
    ranks_.together("the export", [&] {
      if (!has_diverged_ || !exists(options_.export_folder / "model.safetensors")) return;
      throw sl::UsageError("the last loss is not finite, so the model in '",
                           options_.export_folder.string(),
                           "' is kept. Lower --lr, or export to a new folder.");
    });
    sl::export_weights(world_, options_.export_folder, learner_.weights(), {job_.side_files});
    if (reports())
      std::printf("exported to %s\n", sl::printable(options_.export_folder.c_str()).c_str());
  }

  /// Losses are added in the order of the micro-batches, so the sum is the same on any ranks.
  void evaluate() {
    Index const samples = std::min(job_.dataset.held_out_samples(), options_.evaluation_samples);
    Rounds const rounds = rounds_over({0, samples});
    double mean = 0;
    for (Index round = 0; round < rounds.count(); ++round) {
      Batch const batch = job_.dataset.held_out(rounds.samples_of(round, ranks_.rank()), storage_);
      double const share = static_cast<double>(batch.samples()) / static_cast<double>(samples);
      for (double const part : ranks_.all_gather("losses", share * learner_.evaluate(batch))) {
        mean += part;
      }
    }
    if (reports()) print_held_out_loss(job_, samples, mean);
  }

  Job const& job_;
  Options const& options_;
  Learner& learner_;
  sl::AnyGroup world_;
  sl::HostChannel ranks_;
  Position position_;
  bool has_diverged_ = false;
  /// For one micro-batch.
  std::vector<Token> storage_;
};

}  // namespace

void train(Job const& job, Learner& learner, sl::AnyGroup const& world) {
  Run{job, learner, world}.from_start_to_end();
}

}  // namespace gpt
