#include <algorithm>
#include <bit>
#include <string>
#include <vector>

#include "common/flags.hpp"
#include "common/paths.hpp"
#include "lm/app/mesh_flags.hpp"
#include "lm/app/options.hpp"
#include "lm/app/sharding_flags.hpp"
#include "lm/model/stages.hpp"

namespace lm {
namespace {

constexpr Index max_steps = 1'000'000'000;
constexpr Index default_evaluation_tokens = Index{1} << 17;

class CommandLine : examples::Flags {
 public:
  CommandLine(Hardware hardware, Architecture& model)
      : Flags{"Trains " + model.family() +
              " with its parameters, gradients and optimizer state sharded."},
        hardware_{hardware},
        model_{model} {
    options_.learner.samples = 4;
    options_.learner.positions = 64;
    declare_data();
    declare_model();
    declare_batches();
    declare_optimizer();
    declare_ranks();
    if (model_.splits_tensors()) mesh_.declare(*this, options_.learner);
    declare_sharding();
    declare_checkpoints();
    declare_output();
  }

  std::optional<Options> parse(int argc, char const* const* argv) {
    if (!read(argc, argv)) return std::nullopt;
    settle_data();
    given("--init") ? settle_loaded_model() : settle_fresh_model();
    model_.require_trainable(given("--dropout"));
    settle_batches();
    settle_optimizer();
    settle_ranks();
    settle_sharding();
    settle_checkpoints();
    settle_output();
    options_.settings = settings({"--lr",           "--schedule",       "--warmup",
                                  "--weight-decay", "--clip",           "--clip-norm",
                                  "--ema",          "--dropout",        "--seed",
                                  "--seq",          "--held-out",       "--micro-batch",
                                  "--global-batch", "--param-dtype",    "--reduce-dtype",
                                  "--master-dtype", "--gradient-dtype", "--state-dtype",
                                  "--gather-codec", "--gradient-codec", "--no-sync",
                                  "--eval-every",   "--eval-samples",   "--patience"});
    if (options_.trainer.use_warmup_cosine) options_.settings += settings({"--steps"});
    if (model_.splits_tensors()) mesh_.settle(*this, options_);
    require_layout(options_, model_);
    if (options_.ranks) options_.learner.require_mesh_of(*options_.ranks);
    return options_;
  }

 private:
  void declare_data() {
    begin_group("Data");
    path("--text", options_.data.path, "FILE", "Train on a file's bytes");
    path("--tokens", options_.data.path, "FILE",
         "Train on 16- or 32-bit ids: bare, or in llm.c's format")
        ->excludes("--text");
    number("--held-out", options_.data.held_out_fraction, 0.0, 0.99,
           "The fraction of the samples, from the end, that is not trained on");
    flag("--no-shuffle", "Take samples in the file's order");
  }

  void declare_model() {
    begin_group("Model");
    auto* const init = path("--init", options_.learner.init, "DIR",
                            "Start from a transformers " + model_.family() + " folder");
    number("--layers", fresh_.layers, 1, Sizes::max_layers, "Of a fresh model")->excludes(init);
    number("--heads", fresh_.heads, 1, Sizes::max_width, "Of a fresh model")->excludes(init);
    number("--width", fresh_.width, 1, Sizes::max_width, "Of a fresh model")->excludes(init);
    number("--vocab", fresh_.vocabulary, 1, Sizes::max_vocabulary,
           "Of a fresh model; 256 with --text")
        ->excludes(init);
    for (auto const& [name, size, limit, help, instead] : model_.size_flags()) {
      auto* const option = number(name, *size, 1, limit, help)->default_str("");
      if (instead == nullptr) option->excludes(init);
    }
    number("--dropout", options_.dropout, 0.F, 0.99F, "On embeddings, attention and both branches");
    number("--seed", options_.learner.seed, std::uint64_t{0}, ~std::uint64_t{0},
           "For initial weights, shuffling, dropout and the sample");
  }

  void declare_batches() {
    begin_group("Batches");
    number<Index>("--seq", options_.learner.positions, 1, Sizes::max_positions,
                  "Tokens in a sample");
    number<Index>("--micro-batch", options_.learner.samples, 1, max_micro_batch_tokens,
                  "Samples in one pass of one rank");
    number<Index>("--global-batch", options_.trainer.global_batch, 1, max_steps,
                  "Samples in a step");
    number<Index>("--steps", options_.steps, 0, max_steps, "With 0, only evaluate and export");
  }

  void declare_optimizer() {
    begin_group("Optimizer");
    sl::TrainerOptions& trainer = options_.trainer;
    choice("--optimizer", optimizer_, {"adamw", "muon"},
           "Muon takes the blocks' matrices, and leaves AdamW the rest");
    number("--lr", trainer.lr, 0.0, 1e30, "The learning rate; 0.0001 with --init");
    choice("--schedule", schedule_, {"constant", "cosine"}, "Cosine falls to a tenth of the rate");
    number<Index>("--warmup", warmup_steps_, 0, max_steps,
                  "Steps before the cosine; by default a tenth of all, up to 100")
        ->default_str("");
    number("--weight-decay", trainer.weight_decay, 0.0, 1e30, "On matrices only");
    number("--clip", trainer.clip.max_norm, 0.0, 1e30, "The largest gradient norm; 0 for no limit");
    choice("--clip-norm", norm_, {"l1", "l2", "max"}, "The norm that is clipped and logged");
    number("--loss-scale", trainer.loss_scaler.initial_scale, 1.F, 1e30F,
           "The first one, for float16; it then adapts");
    number("--ema", ema_decay_, 0.0, 0.999999, "Evaluate and export an average with this decay")
        ->default_str("");
  }

  void declare_ranks() {
    begin_group("Ranks");
    number("--ranks", ranks_, 1, 1024,
           "How many to start; by default those of torchrun, mpirun or srun, or one")
        ->default_str("");
    choice("--transport", transport_, {"threads", "processes", "mpi"},
           "What --ranks are, or mpi to use that even within a host");
    number("--threads", options_.learner.threads, 1, 1024, "For each CPU rank");
    if (hardware_ == Hardware::gpu) {
      flag("--share-gpu", "Put all ranks on one GPU, for tests");
      flag("--blocking-nccl", "Spare NCCL a thread for each call; a stuck rank then cannot throw");
    }
    number("--timeout", timeout_seconds_, 1, 1'000'000, "Seconds that a rank waits for another");
  }

  void declare_sharding() {
    sharding_.declare(*this);
    number("--ranks-per-host", ranks_per_host_, 1, 1 << 20, "Gather and reduce in two levels")
        ->default_str("");
    flag("--no-sync", "Reduce once a step, at the cost of a whole fp32 gradient on each rank");
  }

  void declare_checkpoints() {
    begin_group("Checkpoints");
    path("--checkpoint", options_.checkpoint_folder, "DIR",
         "Save the run as DIR/step-N, also on SIGTERM, SIGUSR1 or Ctrl-C");
    number<Index>("--save-every", options_.checkpoints.every, 1, max_steps,
                  "Steps between saves, beside the one after the last step")
        ->default_str("");
    flag("--resume", "Go on from the newest checkpoint, if there is one");
    flag("--allow-new-data", "Resume although the data, or its order, has changed");
    number("--keep-last", options_.checkpoints.keep_last, 0, 1'000'000,
           "Checkpoints to keep, beside the best; 0 for all");
    flag("--background-save", "Train on while saving, at the cost of a copy of the state");
    choice("--view", view_, {"sharded", "local", "full"}, "How a checkpoint holds the tensors");
  }

  void declare_output() {
    begin_group("Output");
    path("--export", options_.export_folder, "DIR", "Write weights that transformers opens");
    flag("--overwrite", "Let the export replace another model");
    max_file_size(options_.max_file_bytes);
    path("--log", options_.log, "FILE", "Write a line of JSON for each step");
    path("--trace", options_.trace, "FILE", "Write a trace of the training that Perfetto opens");
    number<Index>("--eval-every", options_.evaluate_every, 1, max_steps,
                  "Steps between held-out losses")
        ->default_str("");
    number<Index>("--patience", options_.patience, 1, max_steps,
                  "Stop after this many that do not improve")
        ->default_str("");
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
    if (given("--text") && !given("--vocab")) fresh_.vocabulary = 256;
    fresh_.positions = static_cast<int>(options_.learner.positions);
    model_.make_fresh(fresh_);
  }

  void settle_loaded_model() {
    LearnerOptions& learner = options_.learner;
    for (Architecture::SizeFlag const& flag : model_.size_flags()) {
      if (given(flag.name))
        throw sl::UsageError("--init excludes ", flag.name, ", which is for a fresh model. ",
                             flag.instead);
    }
    model_.read(learner.init / config_file);
    if (!given("--lr")) options_.trainer.lr = 1e-4;
    int const positions = model_.sizes().positions;
    if (learner.positions <= positions) return;
    if (given("--seq")) {
      throw sl::UsageError("--seq ", learner.positions, " is more than the model's ", positions,
                           " positions. Use that many or fewer.");
    }
    learner.positions = positions;
  }

  void settle_batches() {
    LearnerOptions& learner = options_.learner;
    learner.samples = std::min(learner.samples, options_.trainer.global_batch);
    if (learner.samples * learner.positions > max_micro_batch_tokens) {
      throw sl::UsageError("a micro-batch of ", learner.samples * learner.positions,
                           " tokens is past the limit of ", max_micro_batch_tokens,
                           ". Lower --micro-batch or --seq.");
    }
    if (given("--eval-samples")) return;
    options_.evaluation_samples = default_evaluation_tokens / learner.positions;
  }

  void settle_optimizer() {
    sl::TrainerOptions& trainer = options_.trainer;
    options_.learner.uses_muon = optimizer_ == "muon";
    trainer.state_dtype = sharding_.state_dtype();
    trainer.clip.kind = norm_ == "l1" ? sl::Norm::l1 : norm_ == "l2" ? sl::Norm::l2 : sl::Norm::max;
    trainer.use_warmup_cosine = schedule_ == "cosine";
    if (given("--ema")) trainer.ema = {.decay = ema_decay_};
    // A model with experts gives sums over the tokens, which are that much larger than means.
    if (model_.experts() > 0 && !given("--loss-scale")) {
      auto const tokens =
          static_cast<unsigned>(options_.learner.samples * options_.learner.positions);
      float& scale = trainer.loss_scaler.initial_scale;
      scale = std::max(1.F, scale / static_cast<float>(std::bit_ceil(tokens)));
    }
    require_beside("--patience", "--eval-every");
    if (!trainer.use_warmup_cosine) {
      if (warmup_steps_ == 0) return;
      throw sl::UsageError("the constant schedule has no warm-up. Add --schedule cosine.");
    }
    trainer.warmup_steps =
        given("--warmup") ? warmup_steps_ : std::min<Index>(options_.steps / 10, 100);
    trainer.min_lr = 0.1 * trainer.lr;
  }

  void settle_ranks() {
    if (given("--ranks")) options_.ranks = ranks_;
    options_.timeout = std::chrono::seconds{timeout_seconds_};
    options_.ranks_are_processes = transport_ == "processes";
    options_.forces_mpi = transport_ == "mpi";
    if (hardware_ == Hardware::gpu) {
      options_.shares_gpu = given("--share-gpu");
      options_.has_blocking_nccl = given("--blocking-nccl");
      if (options_.ranks_are_processes) return;
      throw sl::UsageError("each GPU rank is a process, and uses NCCL. Leave out --transport ",
                           transport_, '.');
    }
    if (!options_.forces_mpi || !options_.ranks) return;
    throw sl::UsageError(
        "--transport mpi takes its ranks from mpirun. Leave out --ranks, and use mpirun -np ",
        ranks_, '.');
  }

  void settle_sharding() {
    options_.learner.sharding = sharding_.config(*this);
    options_.learner.sharding.options.ranks_per_host = ranks_per_host_;
    require_beside("--host-copy", "--ranks-per-host");
    options_.trainer.no_sync = given("--no-sync");
  }

  void settle_checkpoints() {
    options_.resumes = given("--resume");
    options_.allows_new_data = given("--allow-new-data");
    require_beside("--allow-new-data", "--resume");
    options_.checkpoints.in_background = given("--background-save");
    if (view_ != "sharded")
      options_.checkpoints.view = view_ == "full" ? sl::ViewKind::full : sl::ViewKind::local;
    for (char const* const name :
         {"--save-every", "--resume", "--keep-last", "--background-save", "--view"}) {
      require_beside(name, "--checkpoint");
    }
  }

  void settle_output() {
    options_.overwrites = given("--overwrite");
    require_beside("--overwrite", "--export");
    require_beside("--max-file-size", "--export");
    examples::Paths paths;
    paths.reads_data(given("--text") ? "--text" : "--tokens", options_.data.path);
    paths.reads_model("--init", options_.learner.init);
    paths.writes("--log", options_.log);
    paths.writes("--trace", options_.trace);
    paths.exports_to("--export", options_.export_folder);
    paths.saves_to("--checkpoint", options_.checkpoint_folder, options_.checkpoints.keep_last > 0);
    paths.require_apart();
  }

  Hardware hardware_;
  Architecture& model_;
  Sizes fresh_{.layers = 4, .heads = 4, .width = 128};
  Options options_;
  std::string schedule_ = "constant";
  std::string transport_ = hardware_ == Hardware::cpu ? "threads" : "processes";
  std::string optimizer_ = "adamw";
  std::string norm_ = "l2";
  std::string view_ = "sharded";
  MeshFlags mesh_;
  ShardingFlags sharding_;
  Index warmup_steps_ = 0;
  double ema_decay_ = 0;
  int ranks_ = 1;
  int ranks_per_host_ = 0;
  int timeout_seconds_ = 600;
};

/// Each of these adds or rounds gradients in a way that depends on the mesh.
void require_ordered_gradients(Options const& options) {
  sl::ShardingOptions const& sharding = options.learner.sharding.options;
  for (auto const& [flag, is_used] :
       {std::pair{"--no-sync", options.trainer.no_sync},
        {"--strategy hybrid_shard", sharding.strategy == sl::Strategy::hybrid_shard},
        {"--ranks-per-host", sharding.ranks_per_host > 0},
        {"--gradient-codec", sharding.gradient_codec != sl::BlockCodec::none},
        {"--gradient-dtype bfloat16", sharding.gradient_dtype != sl::DType::float32}}) {
    if (!is_used) continue;
    throw sl::UsageError(flag, " gives other bits on another mesh, which --grains is there to ",
                         "prevent. Leave it out, or use --grains 0.");
  }
}

}  // namespace

void require_layout(Options const& options, Architecture const& model) {
  LearnerOptions const& learner = options.learner;
  if (learner.expert_capacity > 0 && model.experts() == 0)
    throw sl::UsageError("--expert-capacity is for a model with experts. Leave it out.");
  if (learner.expert_ranks > std::max(model.experts(), 1)) {
    throw sl::UsageError(
        "--expert ", learner.expert_ranks,
        " is the number of ranks that share out the experts, but ", "the model has ",
        model.experts() == 0 ? "none" : "only " + std::to_string(model.experts()),
        learner.init.empty() ? ". Lower it, or give the model more with --experts N."
                             : ". Lower it, or give --init a Mixtral that has more.");
  }
  if (learner.grains > 0 && learner.tensor_ranks > learner.grains) {
    throw sl::UsageError("--tensor ", learner.tensor_ranks, " is more than --grains ",
                         learner.grains,
                         ", and each rank holds whole grains. Lower --tensor, or raise --grains.");
  }
  model.require_divisible(learner.tensor_ranks, learner.grains);
  static_cast<void>(Stages{model.sizes().layers, learner.stages()});
  if (learner.grains > 0) require_ordered_gradients(options);
}

std::optional<Options> parse_options(int argc, char const* const* argv, Hardware hardware,
                                     Architecture& model) {
  return CommandLine{hardware, model}.parse(argc, argv);
}

}  // namespace lm
