#include <shardlib/checkpoint/format/checksum.hpp>
#include <shardlib/comm/launcher.hpp>

#include <string>

#include "common/program.hpp"
#include "lm/app/program.hpp"

namespace lm {
namespace {

sl::ModelFiles model_files_for(Options const& options, Architecture const& model) {
  LearnerOptions const& learner = options.learner;
  bool const is_fresh = learner.init.empty();
  bool const writes_them = !options.export_folder.empty() || !options.checkpoint_folder.empty();
  sl::ModelFiles files =
      is_fresh || !writes_them ? sl::ModelFiles{} : sl::read_model_files(learner.init);
  files.files[config_file] =
      model.config_json(options.facts(), is_fresh ? "" : learner.init / config_file);
  return files;
}

Job prepare(Options const& options, Architecture const& model) {
  LearnerOptions const& learner = options.learner;
  Dataset const dataset{options.data, learner.positions, model.sizes().vocabulary};
  std::span<std::uint8_t const> const tokens = dataset.file().bytes();
  // Ranks that this process starts all read the same files.
  bool const compares_weights =
      !learner.init.empty() && !options.ranks && sl::find_launcher().size > 1;
  return {options,
          model,
          dataset,
          model_files_for(options, model),
          sl::detail::checksum_of(tokens.data(), tokens.size()),
          compares_weights ? checksum_of_weights(learner.init) : ""};
}

}  // namespace

int run_program(int argc, char const* const* argv, Hardware hardware, Architecture& model,
                std::function<void(Job const&)> const& start_ranks) {
  return examples::run_trainer([&] {
    std::optional<Options> options = parse_options(argc, argv, hardware, model);
    if (!options) return;
    // With nowhere to save, a signal may as well end the run at once.
    std::optional<sl::StopSignals> signals;
    if (!options->checkpoint_folder.empty())
      options->trainer.stop_signals = &signals.emplace(sl::StopSignals::When::while_training);
    start_ranks(prepare(*options, model));
  });
}

}  // namespace lm
