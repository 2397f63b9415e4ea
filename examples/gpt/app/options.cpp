#include <CLI/CLI.hpp>

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <sstream>
#include <string>
#include <vector>

#include "gpt/app/options.hpp"

namespace gpt {
namespace {

/// A micro-batch's weight is its count of tokens, which a float holds exactly up to this.
constexpr Index max_micro_batch_tokens = Index{1} << 24;
constexpr Index max_steps = 1'000'000'000;
constexpr Index default_evaluation_tokens = Index{1} << 17;

class CommandLine {
 public:
  explicit CommandLine(Hardware hardware) : hardware_{hardware} {
    Config& config = options_.learner.config;
    config.layers = config.heads = 4;
    config.width = 128;
    options_.learner.samples = 4;
    options_.learner.positions = 64;
    app_.get_formatter()->column_width(34);
    declare_data();
    declare_model();
    declare_batches();
    declare_optimizer();
    declare_ranks();
    declare_checkpoints();
    declare_output();
  }

  std::optional<Options> parse(int argc, char const* const* argv) {
    try {
      app_.parse(argc, argv);
    } catch (CLI::CallForHelp const&) {
      std::fputs(app_.help().c_str(), stdout);
      return std::nullopt;
    } catch (CLI::ParseError const& error) {
      throw sl::UsageError(error.what(), ". See --help.");
    }
    settle_data();
    given("--init") ? settle_loaded_model() : settle_fresh_model();
    settle_batches();
    settle_optimizer();
    settle_ranks();
    settle_checkpoints();
    return options_;
  }

 private:
  void declare_data() {
    group_ = "Data";
    path("--text", options_.data.path, "FILE", "Train on a file's bytes");
    path("--tokens", options_.data.path, "FILE", "Train on uint16 ids: bare, or in llm.c's format")
        ->excludes("--text");
    number("--held-out", options_.data.held_out_fraction, 0.0, 0.99,
           "The fraction of the samples, from the end, that is not trained on");
    flag("--no-shuffle", "Take samples in the file's order");
  }

  void declare_model() {
    group_ = "Model";
    Config& config = options_.learner.config;
    auto* const init =
        path("--init", options_.learner.init, "DIR", "Start from a transformers GPT-2 folder");
    number("--layers", config.layers, 1, Config::max_layers, "Of a fresh model")->excludes(init);
    number("--heads", config.heads, 1, Config::max_width, "Of a fresh model")->excludes(init);
    number("--width", config.width, 1, Config::max_width, "Of a fresh model")->excludes(init);
    number("--vocab", config.vocabulary, 1, 1 << 16, "Of a fresh model; 256 with --text")
        ->excludes(init);
    number("--dropout", options_.learner.dropout, 0.F, 0.99F, "The rate, wherever GPT-2 drops");
    number("--seed", options_.learner.seed, std::uint64_t{0}, ~std::uint64_t{0},
           "For initial weights, shuffling, dropout and the sample");
  }

  void declare_batches() {
    group_ = "Batches";
    number<Index>("--seq", options_.learner.positions, 1, Config::max_positions,
                  "Tokens in a sample");
    number<Index>("--micro-batch", options_.learner.samples, 1, max_micro_batch_tokens,
                  "Samples in one pass of one rank");
    number<Index>("--global-batch", options_.global_batch, 1, max_steps, "Samples in a step");
    number<Index>("--steps", options_.steps, 0, max_steps, "With 0, only evaluate and export");
  }

  void declare_optimizer() {
    group_ = "AdamW";
    LearnerOptions& learner = options_.learner;
    number("--lr", learner.lr, 0.0, 1e30, "The learning rate; 0.0001 with --init");
    choice("--schedule", schedule_, {"constant", "cosine"}, "Cosine falls to a tenth of the rate");
    number<Index>("--warmup", learner.warmup_steps, 0, max_steps,
                  "Steps before the cosine; by default a tenth of all, up to 100")
        ->default_str("");
    number("--weight-decay", learner.weight_decay, 0.0, 1e30, "On matrices only");
    number("--clip", learner.clip, 0.0, 1e30, "The largest gradient norm; 0 for no limit");
  }

  void declare_ranks() {
    group_ = "Ranks";
    std::vector<std::string> const dtypes{"float32", "bfloat16", "float16"};
    number("--ranks", options_.ranks, 1, 1024, "How many to start");
    choice("--transport", transport_, {"threads", "processes"}, "What ranks are");
    choice("--strategy", strategy_, {"full_shard", "shard_grad_op", "no_shard"}, "What is sharded");
    choice("--param-dtype", param_dtype_, dtypes, "For compute; master weights are float32");
    choice("--reduce-dtype", reduce_dtype_, dtypes, "For sums of gradients across ranks");
    number("--threads", options_.learner.threads, 1, 1024, "For each CPU rank");
    flag("--copying-gather", "Copy gathered weights on CPUs too, for hosts with NUMA nodes");
    if (hardware_ == Hardware::gpu) flag("--share-gpu", "Put all ranks on one GPU, for tests");
    number("--timeout", timeout_seconds_, 1, 1'000'000, "Seconds that a rank waits for another");
  }

  void declare_checkpoints() {
    group_ = "Checkpoints";
    CheckpointOptions& checkpoints = options_.checkpoints;
    path("--checkpoint", checkpoints.folder, "DIR", "Save the run as DIR/step-N");
    number<Index>("--save-every", checkpoints.save_every, 1, max_steps,
                  "Steps between saves; by default, only after the last")
        ->default_str("");
    flag("--resume", "Go on from the newest checkpoint, if there is one");
    number("--keep-last", checkpoints.keep_last, 0, 1'000'000, "Checkpoints to keep; 0 for all");
    flag("--background-save", "Train on while saving, at the cost of a copy of the state");
  }

  void declare_output() {
    group_ = "Output";
    path("--export", options_.export_folder, "DIR", "Write fp32 weights that transformers opens");
    path("--log", options_.log, "FILE", "Write a line of JSON for each step");
    number<Index>("--eval-samples", options_.evaluation_samples, 0, max_steps,
                  "The most held-out samples to evaluate; by default 131072 tokens' worth")
        ->default_str("");
    number<Index>("--sample-tokens", options_.sample_tokens, 0, 1 << 20,
                  "The length of the final sample; by default 200 bytes or 32 ids")
        ->default_str("");
  }

  void settle_data() {
    if (!given("--text") && !given("--tokens")) {
      throw sl::UsageError("there is no training data. Give --text FILE or --tokens FILE.");
    }
    options_.data.format = given("--text") ? TokenFormat::text : TokenFormat::ids;
    options_.data.shuffles = !given("--no-shuffle");
    if (!given("--sample-tokens")) options_.sample_tokens = given("--text") ? 200 : 32;
  }

  void settle_fresh_model() {
    Config& config = options_.learner.config;
    if (config.width % config.heads != 0) {
      throw sl::UsageError("--heads ", config.heads, " does not divide --width ", config.width,
                           ". Make the width a multiple of the heads.");
    }
    if (given("--text") && !given("--vocab")) config.vocabulary = 256;
    config.positions = static_cast<int>(options_.learner.positions);
    config.inner_width = 4 * config.width;
  }

  void settle_loaded_model() {
    LearnerOptions& learner = options_.learner;
    learner.config = read_config(learner.init / config_file);
    if (!given("--lr")) learner.lr = 1e-4;
    if (learner.positions <= learner.config.positions) return;
    if (given("--seq")) {
      throw sl::UsageError("--seq ", learner.positions, " is more than the model's ",
                           learner.config.positions, " positions. Use that many or fewer.");
    }
    learner.positions = learner.config.positions;
  }

  void settle_batches() {
    LearnerOptions& learner = options_.learner;
    learner.samples = std::min(learner.samples, options_.global_batch);
    if (learner.samples * learner.positions > max_micro_batch_tokens) {
      throw sl::UsageError("a micro-batch of ", learner.samples * learner.positions,
                           " tokens is past the limit of ", max_micro_batch_tokens,
                           ". Lower --micro-batch or --seq.");
    }
    if (given("--eval-samples")) return;
    options_.evaluation_samples = default_evaluation_tokens / learner.positions;
  }

  void settle_optimizer() {
    LearnerOptions& learner = options_.learner;
    if (schedule_ == "constant") {
      if (learner.warmup_steps == 0) return;
      throw sl::UsageError("the constant schedule has no warm-up. Add --schedule cosine.");
    }
    if (!given("--warmup")) learner.warmup_steps = std::min<Index>(options_.steps / 10, 100);
    learner.total_steps = std::max({options_.steps, learner.warmup_steps, Index{1}});
    learner.final_lr_fraction = 0.1;
  }

  void settle_ranks() {
    LearnerOptions& learner = options_.learner;
    learner.strategy = sl::parse_strategy(strategy_);
    learner.param_dtype = sl::parse_dtype(param_dtype_);
    learner.reduce_dtype = sl::parse_dtype(reduce_dtype_);
    learner.copying_gather = given("--copying-gather");
    options_.timeout = std::chrono::seconds{timeout_seconds_};
    options_.ranks_are_processes = transport_ == "processes";
    if (hardware_ == Hardware::cpu) return;
    options_.shares_gpu = given("--share-gpu");
    if (options_.ranks_are_processes) return;
    throw sl::UsageError("each GPU rank is a process. Leave out --transport threads.");
  }

  void settle_checkpoints() {
    options_.checkpoints.resumes = given("--resume");
    options_.checkpoints.in_background = given("--background-save");
    for (char const* const name :
         {"--save-every", "--resume", "--keep-last", "--background-save"}) {
      if (!given(name) || given("--checkpoint")) continue;
      throw sl::UsageError(name, " needs a folder. Add --checkpoint DIR.");
    }
  }

  [[nodiscard]] bool given(char const* name) const { return app_.count(name) > 0; }

  void flag(char const* name, std::string const& help) { app_.add_flag(name, help)->group(group_); }

  /// A flag that is given twice takes its last value, so scripts can have defaults.
  CLI::Option* option(char const* name, char const* type, std::string const& help,
                      std::function<void(std::string const&)> const& take) {
    return app_.add_option_function<std::string>(name, take, help)
        ->type_name(type)
        ->group(group_)
        ->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  }

  CLI::Option* path(char const* name, std::filesystem::path& target, char const* type,
                    std::string const& help) {
    return option(name, type, help, [name, &target](std::string const& text) {
      if (text.empty()) throw sl::UsageError(name, " is empty. Give it a path.");
      target = text;
    });
  }

  void choice(char const* name, std::string& target, std::vector<std::string> const& choices,
              std::string const& help) {
    std::string listed;
    for (std::string const& one : choices) listed += (listed.empty() ? "" : ", ") + one;
    option(name, "NAME", help + ": " + listed, [=, &target](std::string const& text) {
      if (std::ranges::count(choices, text) == 0) {
        throw sl::UsageError(name, " cannot be '", text, "'. Use one of ", listed, '.');
      }
      target = text;
    })->default_str(target);
  }

  /// CLI11's own conversion lets NaN through a range, wraps negatives and reads 010 as octal.
  template <class T>
  CLI::Option* number(char const* name, T& target, T low, T high, std::string const& help) {
    auto const take = [=, &target](std::string const& text) {
      char const* const end = text.data() + text.size();
      auto const [stop, error] = std::from_chars(text.data(), end, target);
      if (error == std::errc{} && stop == end && target >= low && target <= high) return;
      std::string const kind = std::is_integral_v<T> ? "whole number" : "number";
      throw sl::UsageError(name, " cannot be '", text, "'. Use a ",
                           kind + " from " + shown(low) + " to " + shown(high) + '.');
    };
    return option(name, std::is_integral_v<T> ? "N" : "X", help, take)->default_str(shown(target));
  }

  template <class T>
  static std::string shown(T value) {
    return (std::ostringstream{} << value).str();
  }

  Hardware hardware_;
  CLI::App app_{"Trains GPT-2 with its parameters, gradients and optimizer state sharded."};
  std::string group_;
  Options options_;
  std::string schedule_ = "constant";
  std::string transport_ = hardware_ == Hardware::cpu ? "threads" : "processes";
  std::string strategy_ = "full_shard";
  std::string param_dtype_ = "float32";
  std::string reduce_dtype_ = "float32";
  int timeout_seconds_ = 600;
};

}  // namespace

std::optional<Options> parse_options(int argc, char const* const* argv, Hardware hardware) {
  return CommandLine{hardware}.parse(argc, argv);
}

}  // namespace gpt
