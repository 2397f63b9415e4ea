#include <string>

#include "common/program.hpp"
#include "gpt/app/program.hpp"

namespace gpt {
namespace {

SideFiles side_files_for(Options const& options) {
  LearnerOptions const& learner = options.learner;
  bool const is_fresh = learner.init.empty();
  SideFiles files = is_fresh ? SideFiles{} : read_side_files(learner.init);
  files[config_file] =
      config_json(learner.config, options.dropout, is_fresh ? "" : learner.init / config_file);
  return files;
}

void require_apart_from_inputs(char const* flag, std::filesystem::path const& output,
                               Options const& options) {
  std::error_code ignored;
  bool const is_in_model =
      equivalent(output.parent_path() / ".", options.learner.init, ignored) &&
      exists(output, ignored) &&
      (output.extension() == ".safetensors" || output.filename() == config_file);
  if (!is_in_model && !equivalent(output, options.data.path, ignored)) return;
  throw sl::UsageError(flag, " would overwrite the ", is_in_model ? "model" : "training data",
                       ". Give it a file of its own.");
}

Job prepare(Options const& options) {
  LearnerOptions const& learner = options.learner;
  require_apart_from_inputs("--log", options.log, options);
  require_apart_from_inputs("--trace", options.trace, options);
  if (!options.trace.empty() && options.trace == options.log)
    throw sl::UsageError("--trace and --log are one file. Give each its own.");
  return {options, Dataset{options.data, learner.positions, learner.config.vocabulary},
          side_files_for(options)};
}

}  // namespace

int run_program(int argc, char const* const* argv, Hardware hardware,
                std::function<void(Job const&)> const& start_ranks) {
  return examples::exit_status_of([&] {
    std::optional<Options> options = parse_options(argc, argv, hardware);
    if (!options) return;
    // With nowhere to save, a signal may as well end the run at once.
    std::optional<sl::StopSignals> signals;
    if (!options->checkpoint_folder.empty())
      options->trainer.stop_signals = &signals.emplace(sl::StopSignals::When::while_training);
    start_ranks(prepare(*options));
  });
}

}  // namespace gpt
