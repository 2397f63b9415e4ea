// What the manual says of optimizers and the trainer, where no other suite checks it.

#include <cmath>
#include <initializer_list>
#include <string>
#include <tuple>
#include <vector>

#include "common.hpp"

namespace pin {
namespace {

/// A matrix of 2 by 2 and a bias of 5, which are all ones.
struct NineOnes {
  explicit NineOnes(World const& world) : fsdp{world, model(), sl::wrap::None{}} {}

  static Model model() {
    Model model;
    model.add("matrix", {2, 2}, sl::init::Ones{});
    model.add("bias", {5}, sl::init::Ones{});
    return model;
  }
  float first(char const* name) { return whole(fsdp.group(), fsdp, name)[0]; }

  sl::FullySharded<> fsdp;
};

TEST_CASE("AdamW, and the parts of a step") {
  on_ranks(2, [](World& world) {
    NineOnes net{world};
    auto const stream = world.stream();
    sl::ParameterGroup const biases{
        .select = sl::name_contains("bias"), .lr = 0.2, .weight_decay = 0.0};
    sl::AdamWOptions const options{.lr = 0.1,
                                   .beta1 = 0.5,
                                   .beta2 = 0.75,
                                   .eps = 1e-9,
                                   .weight_decay = 0.5,
                                   .groups = {biases}};
    sl::AdamW adamw{net.fsdp, options};

    give_gradient(net.fsdp, 2);
    CHECK(sl::measure(adamw, sl::Norm::l1, stream).read().grad_norm == 18);
    CHECK(sl::discard(adamw, stream).read().skipped);

    give_gradient(net.fsdp, 2);
    CHECK(sl::measure(adamw, stream).read().grad_norm == 6);
    CHECK(sl::apply(adamw, sl::ClipOptions{3}, stream).read().updates == 1);
    sl::StepReport const report = adamw.last_report(stream).read();
    CHECK(report.lr == about(0.1));
    CHECK(report.loss == 0);
    CHECK(report.total_weight == 2);
    CHECK(report.loss_scale == 1);
    CHECK(report.clip_factor == about(0.5));
    CHECK(report.overflows_in_a_row == 0);

    // A first update moves by its rate.
    CHECK(net.first("matrix") == about(0.95 - 0.1));
    CHECK(net.first("bias") == about(1 - 0.2));
    CHECK(whole(world, adamw, "bias.exp_avg")[4] == about(0.5));
  });
}

/// A clip policy of the user's.
struct Halve {
  static sl::Norm norm() { return sl::Norm::l1; }
  static double factor(double /*measured*/) { return 0.5; }
};

void multiply(sl::MatrixProduct const& p, sl::Cpu::StreamRef /*stream*/) {
  for (sl::Index i = 0; i < p.rows * p.columns; ++i) {
    sl::Index const row = i / p.columns;
    sl::Index const column = i % p.columns;
    p.c[i] = 0;
    for (sl::Index k = 0; k < p.depth; ++k) {
      p.c[i] += p.a[p.a_is_transposed ? k * p.rows + row : row * p.depth + k] *
                p.b[p.b_is_transposed ? column * p.depth + k : k * p.columns + column];
    }
  }
}

TEST_CASE("Muon and SGD together, under a loss scaler and a clip of the user's") {
  on_ranks(2, [](World& world) {
    NineOnes net{world};
    sl::Muon muon{net.fsdp,
                  multiply,
                  {.lr = 1,
                   .momentum = 0.5,
                   .weight_decay = 0,
                   .nesterov = false,
                   .iterations = 1,
                   .only = sl::name_contains("matrix")}};
    sl::Sgd sgd{net.fsdp,
                {.lr = 0.05,
                 .momentum = 0.5,
                 .weight_decay = 1,
                 .nesterov = true,
                 .only = sl::fewer_dimensions_than(2)}};
    sgd.set_rates([](double base) { return 2 * base; }, world.stream());
    sl::LossScaler scaler{
        world,
        {.initial_scale = 8, .growth_factor = 4, .backoff_factor = 0.25, .growth_interval = 1}};
    muon.use(scaler);
    muon.use(sl::Mesh<>{world, {{"pipeline", 1}, {"shard", 2}}});

    give_gradient(net.fsdp, 2 * *scaler.scale(world.stream()));
    CHECK(sl::step(std::tie(muon, sgd), Halve{}, world.stream()).read().grad_norm == 18);
    muon.drop_scaler();
    CHECK(scaler.read(world.stream()) == 32);
    // The one singular value goes from 1 to the sum of the iteration's coefficients.
    CHECK(net.first("matrix") == about(1 - (3.4445 - 4.7750 + 2.0315) / 2));
    CHECK(net.first("bias") == about(1 - 0.1 * (2 + 0.5 * 2)));
    // Checkpoints have these keys.
    sl::StateDict const dict = sl::state_dict(world, sl::FullView{muon});
    CHECK(dict.tensors.contains("matrix.momentum_buffer"));
    CHECK(dict.tensors.contains("muon.updates"));
  });
}

TEST_CASE("averages and snapshots") {
  on_ranks(2, [](World& world) {
    NineOnes net{world};
    auto const stream = world.stream();
    sl::Sgd sgd{net.fsdp, {.lr = 1}};
    sl::Ema ema{net.fsdp, {.decay = 0.5, .unbiased = false}};
    sl::BestState best{net.fsdp, {.higher_is_better = true}};
    CHECK(best.offer(7, stream));

    give_gradient(net.fsdp, 4);
    ema.update(sl::step(sgd, sl::NoClip{}));
    CHECK(ema.swapped_in(stream, [&] { return net.first("bias"); }) == -1);
    ema.update(stream);
    CHECK(whole(world, ema, "bias.ema")[0] == -2);
    ema.reset(stream);
    CHECK(whole(world, ema, "bias.ema")[0] == -3);

    CHECK(!best.offer(6));
    CHECK(best.metric(stream) == 7);
    best.restore(stream);
    CHECK(net.first("bias") == 1);
  });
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
    CHECK(training.batch().step == training.step());
    CHECK(training.batch().number == training.group().rank());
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
  test::ScratchFolder const scratch;
  sl::StopSignals const signals{sl::StopSignals::When::while_training};
  on_ranks(2, [&](World& world) {
    Bowl bowl{world};
    sl::Sgd sgd{bowl.fsdp, {.lr = 1}};
    sl::Sampler sampler{4};
    sl::TrainerOptions const options{
        .global_batch = 2,
        .clip = {.max_norm = 100},
        .schedule = [](double base, sl::Index /*updates*/) { return base / 2; },
        .stop_signals = &signals};
    sl::Trainer trainer{bowl.fsdp, sgd, sampler, bowl.passes(), options};
    CHECK(&trainer.optimizer() == &sgd);
    CHECK(trainer.ema() == nullptr);

    Diary diary;
    sl::Validation validation{3, bowl.forward, 1};
    sl::EarlyStopping early{{.patience = 2, .min_delta = 0.5}};
    sl::Throughput throughput{"samples", false};
    sl::Progress progress{"samples"};
    sl::JsonLines log{world, scratch.path() / "log.jsonl", false};
    sl::Checkpoints checkpoints{world, scratch.path() / "run", {.every = 1, .keep_last = 1}};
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

    training.save(scratch.path() / "local", sl::ViewKind::local, {});
    kept = 0;
    training.load(scratch.path() / "local", sl::ViewKind::local);
    CHECK(kept == 3);
    CHECK(sl::state_dict(world, training.state(sl::ViewKind::full)).values.at("callback.diary") ==
          diary.text);
  });
  CHECK(signals.received() == 0);
  CHECK(fs::file_size(scratch.path() / "log.jsonl") > 0);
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

TEST_CASE("a configuration has keys for the savings, and makes the model that it names") {
  sl::ShardingOptions const savings = sl::ShardingConfig::parse({{"shard_ranks", "4"},
                                                                 {"forward_prefetch", "false"},
                                                                 {"sync_module_states", "true"},
                                                                 {"use_orig_params", "true"},
                                                                 {"buffer_dtype", "fp16"},
                                                                 {"master_dtype", "bf16"},
                                                                 {"gradient_dtype", "bf16"},
                                                                 {"gather_codec", "fp8"},
                                                                 {"gradient_codec", "int4"},
                                                                 {"ranks_per_host", "2"},
                                                                 {"host_copy", "true"}})
                                          .options;
  CHECK((savings.shard_ranks == 4 && savings.ranks_per_host == 2));
  CHECK((!savings.forward_prefetch && savings.sync_module_states && savings.host_copy));
  CHECK(savings.buffer_dtype == sl::DType::float16);
  CHECK(savings.master_dtype == sl::DType::bfloat16);
  CHECK(savings.gradient_dtype == sl::DType::bfloat16);
  CHECK(savings.gather_codec == sl::BlockCodec::fp8);
  CHECK(savings.gradient_codec == sl::BlockCodec::int4);

  Model model;
  model.add("h.weight", {2}, Ramp{});
  auto const config = sl::ShardingConfig::parse({{"min_num_params", "2"}});
  on_ranks(2, [&](World& world) {
    CHECK(sl::with_sharded(world, model, config, [](auto& fsdp) { return fsdp.unit_count(); }) ==
          2);
  });
}

}  // namespace
}  // namespace pin
