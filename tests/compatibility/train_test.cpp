#include "common.hpp"

namespace pin {
namespace {

static_assert(are_first(sl::Remainder::keep, sl::Remainder::drop, sl::Remainder::run_on));
static_assert(are_first(sl::WrapKind::none, sl::WrapKind::by_size, sl::WrapKind::by_kind));
static_assert(are_first(sl::StopSignals::When::always, sl::StopSignals::When::while_training));

TEST_CASE("a sampler") {
  sl::Sampler sampler{
      7, sl::SamplerOptions{
             .micro_batch = 2, .shuffle = false, .seed = 1, .remainder = sl::Remainder::keep}};
  CHECK(sampler.options().micro_batch == 2);
  CHECK(sampler.samples() == 7);
  CHECK(sampler.steps_until(2, 4) == 4);
  CHECK(sampler.begin_step(4, 2) == 1);
  CHECK(sampler.batch(0, 1)[1] == 3);
  CHECK(sampler.position() == 4);
  CHECK(sampler.sample_at(0, 5) == 5);
  sampler.next_epoch();
  CHECK(sampler.epoch() == 1);
  on_ranks(1, [&](World& world) {
    CHECK(sl::state_dict(world, sampler.state()).values.at("sampler.epoch") == "1");
  });
  CHECK(!sl::Sampler{std::nullopt}.samples());
}

/// The loss is half the square of one weight, which starts at 8.
struct Bowl {
  explicit Bowl(World const& world) : fsdp{world, model, sl::wrap::None{}} {}

  sl::Passes passes() {
    return {.forward = forward,
            .backward = [this](sl::Batch const&) { give_gradient(fsdp, value); },
            .idle = [this](sl::Pass pass) { fsdp.idle(pass, {}); }};
  }

  Model model;
  sl::TensorId weight = model.add("w", {1, 1}, sl::init::Full{8});
  sl::FullySharded<> fsdp;
  float value = 0;
  float loss = 0;
  sl::Forward forward = [this](sl::Batch const& batch) {
    fsdp.forward(fsdp.root(), {}, [&](auto weights) { value = weights[weight][0]; });
    loss = value * value / 2;
    return sl::MicroBatch{static_cast<float>(batch.samples.size()), &loss};
  };
};

/// Writes a letter for each hook, and stops the run after its second step.
struct Diary : sl::TrainerCallback {
  void train_begin(sl::Training& /*training*/) override { text += 'T'; }
  void epoch_begin(sl::Training& /*training*/) override { text += 'E'; }
  void batch_begin(sl::Training& training) override {
    sl::Batch const expected{.samples = {},
                             .step = training.step(),
                             .number = training.group().rank(),
                             .loss_scale = nullptr};
    CHECK(training.batch().step == expected.step);
    CHECK(training.batch().number == expected.number);
    text += 'B';
  }
  void batch_end(sl::Training& training) override {
    CHECK(training.batch_loss() == (training.step() == 0 ? 32 : 8));
    text += 'b';
  }
  void step_begin(sl::Training& /*training*/) override { text += 'S'; }
  void step_end(sl::Training& training) override {
    CHECK(training.is_log_step());
    CHECK(training.last_step() == 5);
    if (training.step() == 2) training.request_stop();
    text += 's';
  }
  void epoch_end(sl::Training& /*training*/) override { text += 'e'; }
  void train_end(sl::Training& /*training*/) override { text += 't'; }
  [[nodiscard]] int order() const override { return 1; }
  sl::State state() override { return sl::value("diary", text); }

  std::string text;
};

TEST_CASE("a trainer and its callbacks") {
  Scratch const scratch;
  sl::StopSignals const signals{sl::StopSignals::When::while_training};
  on_ranks(2, [&](World& world) {
    Bowl bowl{world};
    sl::Sgd sgd{bowl.fsdp, {.lr = 1}};
    sl::Sampler sampler{4};
    sl::TrainerOptions const options{
        .accumulation = 1,
        .global_batch = 2,
        .no_sync = false,
        .use_amp = false,
        .loss_scaler = {},
        .clip = {.max_norm = 100},
        .lr = 1,
        .weight_decay = 0,
        .state_dtype = sl::DType::float32,
        .use_warmup_cosine = false,
        .warmup_steps = {},
        .total_steps = {},
        .min_lr = 0,
        .schedule = [](double base, sl::Index /*updates*/) { return base / 2; },
        .ema = {},
        .stop_signals = &signals};
    sl::Trainer<sl::Cpu> trainer{bowl.fsdp, sgd, sampler, bowl.passes(), options};
    CHECK(&trainer.optimizer() == &sgd);
    CHECK(trainer.ema() == nullptr);

    Diary diary;
    sl::Validation validation{3, bowl.forward, 1};
    sl::EarlyStopping early{sl::EarlyStoppingOptions{.patience = 2, .min_delta = 0.5}};
    sl::Throughput throughput{"samples", false};
    sl::Progress progress{"samples"};
    sl::JsonLines log{world, scratch / "log.jsonl", false};
    sl::Checkpoints checkpoints{world, scratch / "run",
                                sl::CheckpointOptions{.every = 1,
                                                      .at_end = true,
                                                      .keep_last = 1,
                                                      .keep_best = true,
                                                      .view = sl::ViewKind::sharded,
                                                      .in_background = false,
                                                      .saving = {}}};
    sl::Training& training = trainer;
    for (sl::TrainerCallback* const callback : std::initializer_list<sl::TrainerCallback*>{
             &diary, &validation, &early, &throughput, &progress, &log, &checkpoints}) {
      training.add(*callback);
    }
    sl::Index kept = 3;
    training.keep(sl::value("kept", kept));
    CHECK(!checkpoints.resume(training));

    // Each step halves the weight.
    CHECK(training.train(sl::Training::endless, 1, 5, 2) == std::vector<double>{32, 8});
    sl::Progress::erase();
    log.close();
    CHECK(diary.text == "TEBbSsBbSset");
    CHECK(training.losses().size() == 2);
    CHECK(training.epoch() == 0);
    CHECK(training.report().grad_norm == 4);
    CHECK(training.perplexity() == about(std::exp(8)));
    CHECK(training.validation_loss() == 2);
    CHECK(training.was_stopped());
    CHECK(!training.was_interrupted());
    CHECK(!early.has_given_up());
    CHECK(throughput.rate() > 0);
    CHECK(checkpoints.folder().best() == 2);
    CHECK(training.evaluate(3, bowl.forward) == 2);
    training.set_validation_loss(1);
    CHECK(training.validation_loss() == 1);

    training.save(scratch / "local", sl::ViewKind::local, {});
    kept = 0;
    training.load(scratch / "local", sl::ViewKind::local);
    CHECK(kept == 3);
    CHECK(sl::state_dict(world, training.state(sl::ViewKind::full)).values.at("callback.diary") ==
          diary.text);
  });
  CHECK(signals.received() == 0);
  CHECK(fs::file_size(scratch / "log.jsonl") > 0);
}

TEST_CASE("a trainer with its own AdamW") {
  on_ranks(2, [](World& world) {
    Bowl bowl{world};
    sl::Sampler sampler{1};
    sl::Trainer trainer{bowl.fsdp,
                        sampler,
                        bowl.passes(),
                        {.lr = 0.5, .weight_decay = 0.25, .ema = sl::EmaOptions{}}};
    CHECK(trainer.train().size() == 1);
    CHECK(whole(world, *trainer.ema(), "w.ema")[0] == about(8 * 0.875 - 0.5));
    trainer.with_averaged_weights([&] { bowl.forward({}); });
    CHECK(bowl.value == about(6.5));
  });
}

TEST_CASE("a configuration") {
  CHECK(sl::parse_strategy("NO_SHARD") == sl::Strategy::no_shard);
  CHECK(sl::parse_norm("inf") == sl::Norm::max);
  sl::ShardingConfig const parsed =
      sl::ShardingConfig::parse({{"use", "true"},
                                 {"sharding_strategy", "hybrid_shard"},
                                 {"shard_ranks", "2"},
                                 {"param_dtype", "bf16"},
                                 {"reduce_dtype", "fp32"},
                                 {"buffer_dtype", "fp32"},
                                 {"mixed_precision_policy", "fp16"},
                                 {"use_amp", "true"},
                                 {"per_block", "true"},
                                 {"block_classes", "Block"},
                                 {"auto_wrap_policy", "transformer"},
                                 {"min_num_params", "9"},
                                 {"cpu_offload", "false"},
                                 {"backward_prefetch", "backward_post"},
                                 {"forward_prefetch", "false"},
                                 {"limit_all_gathers", "3"},
                                 {"sync_module_states", "true"},
                                 {"use_orig_params", "true"},
                                 {"master_dtype", "fp32"},
                                 {"gradient_dtype", "fp32"},
                                 {"gather_codec", "fp8"},
                                 {"gradient_codec", "int4"},
                                 {"ranks_per_host", "2"},
                                 {"host_copy", "true"}});
  CHECK(parsed.is_sharding());
  CHECK(parsed.param_dtype == sl::DType::bfloat16);
  CHECK(parsed.wrap == sl::WrapKind::by_kind);
  CHECK(parsed.options.limit_all_gathers == 3);

  sl::ShardingConfig const config{.use = true,
                                  .param_dtype = sl::DType::float32,
                                  .reduce_dtype = sl::DType::float32,
                                  .cpu_offload = false,
                                  .wrap = sl::WrapKind::by_size,
                                  .block_classes = {},
                                  .min_num_params = 2,
                                  .options = {}};
  Model model;
  model.add("h.weight", {2}, Ramp{});
  CHECK(config.units(model).size() == 1);
  on_ranks(2, [&](World& world) {
    std::unique_ptr<sl::ShardedModel<float>> const made =
        sl::make_sharded<float>(world, model, config);
    CHECK(made->unit_count() == 2);
    CHECK(sl::with_sharded(world, model, config, [](auto& fsdp) { return fsdp.unit_count(); }) ==
          2);
  });
}

}  // namespace
}  // namespace pin
