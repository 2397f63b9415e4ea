#include <algorithm>
#include <cstdio>
#include <vector>

#include "gpt/app/progress.hpp"
#include "gpt/app/step_log.hpp"
#include "gpt/app/summary.hpp"
#include "gpt/data/rounds.hpp"
#include "gpt/train/loop.hpp"
#include "gpt/train/sampling.hpp"

namespace gpt {
namespace {

class Run {
 public:
  Run(Job const& job, Learner& learner, sl::HostChannel const& ranks)
      : job_{job},
        options_{job.options},
        learner_{learner},
        ranks_{ranks},
        storage_(options_.learner.samples * (options_.learner.positions + 1)) {}

  void from_start_to_end() {
    // Both outputs are tried first, so that a run is not lost at its end.
    if (!options_.export_folder.empty()) learner_.check_export(options_.export_folder);
    StepLog log{reports() ? options_.log : ""};
    introduce();
    take_steps(log);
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

  void take_steps(StepLog& log) {
    Progress progress{options_.steps, options_.global_batch * options_.learner.positions};
    Index skipped = 0;
    for (Index step = 0; step < options_.steps; ++step) {
      sl::StepReport const report = take_step(step);
      skipped += report.skipped ? 1 : 0;
      log.write(step + 1, report);
      if (reports()) progress.update(step + 1, report.loss);
    }
    if (reports()) print_skips(skipped, options_.steps);
  }

  /// Its data and its dropout depend on nothing but the seed and `step`.
  sl::StepReport take_step(Index step) {
    Rounds const rounds =
        rounds_over({step * options_.global_batch, (step + 1) * options_.global_batch});
    sl::RandomKey const key = sl::RandomKey{options_.learner.seed, "dropout"}.fork(step);
    for (Index round = 0; round < rounds.count(); ++round) {
      Batch batch = job_.dataset.training(rounds.samples_of(round, ranks_.rank()), storage_);
      batch.key = key.fork(rounds.number(round, ranks_.rank()));
      learner_.accumulate(batch);
    }
    return learner_.step();
  }

  void export_weights() {
    if (options_.export_folder.empty()) return;
    learner_.export_to(options_.export_folder, job_.side_files);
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
  sl::HostChannel ranks_;
  /// For one micro-batch.
  std::vector<Token> storage_;
};

}  // namespace

void train(Job const& job, Learner& learner, sl::HostChannel const& ranks) {
  Run{job, learner, ranks}.from_start_to_end();
}

}  // namespace gpt
