#include <shardlib/checkpoint/export.hpp>
#include <shardlib/checkpoint/quantized_rows.hpp>
#include <shardlib/comm/connect.hpp>
#include <shardlib/comm/launch.hpp>
#include <shardlib/train/checkpoints.hpp>
#include <shardlib/train/progress.hpp>

#include <iostream>
#include <limits>
#include <optional>

#include "common/program.hpp"
#include "common/run_record.hpp"
#include "kg/app/learner.hpp"
#include "kg/app/summary.hpp"

namespace kg {
namespace {

std::string lines_of(std::vector<std::string> const& names) {
  std::string text;
  for (std::string const& name : names) text += name + '\n';
  return text;
}

class Run final : sl::TrainerCallback {
 public:
  Run(sl::Group<> const& world, Options const& options, Graph const& graph,
      sl::StopSignals const* signals)
      : world_{world},
        options_{options},
        graph_{graph},
        learner_{world, options, graph},
        sampler_{learner_.samples(),
                 {.micro_batch = options.micro_batch,
                  .seed = options.seed,
                  .accepts_other_order = true}},
        trainer_{learner_.trainer(
            sampler_, {.global_batch = options.global_batch,
                       .clip = options.clip > 0 ? sl::ClipOptions{options.clip} : sl::ClipOptions{},
                       .use_warmup_cosine = false,
                       .stop_signals = signals})} {}

  void from_start_to_end() {
    if (reports()) print_graph(graph_);
    if (reports()) std::cout << to_string(learner_.plan());
    trainer_->add(*this);
    trainer_->add(progress_);
    if (!options_.checkpoint_folder.empty()) open_checkpoints();

    // The outputs are tried first, so that a run is not lost at its end.
    if (!options_.export_folder.empty())
      sl::check_export_folder(world_, options_.export_folder, exported(), export_options());
    if (checkpoints_ && sampler_.epoch() < options_.epochs) {
      checkpoints_->folder().hold();
      sl::check_export_folder(world_, options_.checkpoint_folder);
    }
    world_.host().together("the plan", [&] {
      if (reports() && !options_.saved_plan.empty())
        sl::save_plan(options_.saved_plan, learner_.plan());
    });
    auto const trace =
        options_.trace.empty() ? nullptr : std::make_unique<sl::Trace>(world_, options_.trace);
    trainer_->train(options_.epochs);
    examples::LateFailure failure;
    if (trace) failure.finish_trace(*trace, reports());
    if (sl::CacheReport const cache = learner_.cache_report(); reports() && cache.ids > 0)
      print_cache(cache);
    if (reports() && skipped_ > 0)
      std::cout << "note: " << skipped_ << " steps overflowed and were skipped. Lower the rates.\n";
    if (trainer_->was_interrupted()) {
      if (reports())
        std::cout << "stopped at step " << trainer_->step() << "; go on with --resume\n";
    } else {
      if (!options_.export_folder.empty()) export_weights();
      evaluate();
    }
    failure.raise(world_.host());
  }

 private:
  [[nodiscard]] bool reports() const { return world_.rank() == 0; }

  void step_end(sl::Training& training) override { skipped_ += training.report().skipped ? 1 : 0; }

  [[nodiscard]] std::string describe_run() const {
    return options_.model_json + " on " + graph_.describe();
  }

  void open_checkpoints() {
    trainer_->add(checkpoints_.emplace(
        world_, options_.checkpoint_folder,
        sl::CheckpointOptions{.every = options_.save_every, .keep_last = options_.keep_last}));
    trainer_->keep(sl::value("kg.run", saved_run_));
    trainer_->keep(record_.state());
    std::optional<Index> const newest = checkpoints_->folder().newest();
    if (!newest) return;
    std::string const path = checkpoints_->folder().path_of(*newest);
    if (!options_.resumes) {
      throw sl::UsageError('\'' + path,
                           "' is from an earlier run. Add --resume to go on from it, or give "
                           "--checkpoint another folder.");
    }
    sl::load(world_, path, sl::value("kg.run", saved_run_), {.strict = false});
    if (saved_run_ != describe_run()) {
      throw sl::UsageError('\'' + path, "' is of the model ", saved_run_, ", but this is ",
                           describe_run(), ". Resume with that run's flags and data.");
    }
    record_.resume(*trainer_, path, sl::ViewKind::sharded, options_.allows_new_data);
  }

  [[nodiscard]] sl::State exported() {
    if (!options_.export_rows) return learner_.weights();
    return sl::quantized_rows(learner_.weights(), *options_.export_rows,
                              sl::name_contains("entities"));
  }

  [[nodiscard]] sl::ExportOptions export_options() const {
    return {.files = {{"config.json", options_.model_json + '\n'},
                      {"entities.txt", lines_of(graph_.entities)},
                      {"relations.txt", lines_of(graph_.relations)}},
            .replaces_other_model = options_.overwrites};
  }

  void export_weights() {
    examples::require_fit_to_export(world_.host(), trainer_->report().loss, options_.export_folder);
    sl::export_weights(world_, options_.export_folder, exported(), export_options());
    if (reports())
      std::cout << "exported to " << sl::printable(options_.export_folder.c_str()) << '\n';
  }

  void evaluate() {
    Metrics valid{.mrr = std::numeric_limits<double>::quiet_NaN()};
    if (!graph_.valid.empty()) {
      valid = learner_.evaluate(graph_.valid);
      if (reports()) print_metrics("valid", valid);
    }
    Metrics const test = learner_.evaluate(graph_.test);
    if (reports()) print_metrics("test", test);
    if (reports() && options_.prints_json) print_json(graph_, test, valid.mrr, trainer_->step());
  }

  sl::Group<> world_;
  Options const& options_;
  Graph const& graph_;
  Learner learner_;
  sl::Sampler sampler_;
  std::unique_ptr<sl::Training> trainer_;
  sl::Progress progress_{"edges"};
  std::optional<sl::Checkpoints> checkpoints_;
  std::string saved_run_ = describe_run();
  examples::RunRecord record_{"edges shuffled by --seed " + std::to_string(options_.seed),
                              options_.settings};
  Index skipped_ = 0;
};

void train(Options const& options) {
  Graph const graph = read_graph(options.data, options.columns);
  // With nowhere to save, a signal may as well end the run at once.
  std::optional<sl::StopSignals> signals;
  if (!options.checkpoint_folder.empty()) signals.emplace(sl::StopSignals::When::while_training);
  auto const run = [&](sl::Group<>& world) {
    // Under a launcher, each rank has had a command line and files of its own.
    world.host().agree("the flags", graph.describe() + '\n' + options.description);
    Run{world, options, graph, signals ? &*signals : nullptr}.from_start_to_end();
  };
  if (!options.ranks) return sl::connect({options.timeout}, run);
  sl::launch(*options.ranks, {sl::RanksAs::threads, options.timeout}, run);
}

}  // namespace
}  // namespace kg

int main(int argc, char** argv) {
  return examples::run_trainer([&] {
    if (auto const options = kg::parse_options(argc, argv)) kg::train(*options);
  });
}
