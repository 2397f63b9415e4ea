#include <shardlib/checkpoint/export.hpp>
#include <shardlib/storage/file.hpp>
#include <shardlib/train/checkpoints.hpp>
#include <shardlib/train/config.hpp>
#include <shardlib/train/json_lines.hpp>
#include <shardlib/train/progress.hpp>
#include <shardlib/train/trainer.hpp>
#include <shardlib/train/validation.hpp>

#include <csignal>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

#include "support/ones.hpp"

namespace {

using test::check_throws;
using test::Group;
using test::Index;

/// Pulls a weight towards the mean of the batch's sample numbers, with some keyed noise.
template <class Param>
struct Pull {
  Param const* weights;
  Param* gradients;
  float target;
  float const* scale;

  SHARDLIB_HOST_DEVICE void operator()(Index i) const {
    gradients[i] = static_cast<Param>((weights[i] - target) / 8 * (scale == nullptr ? 1 : *scale));
  }
};

/// The loss of a batch is the mean of its sample numbers.
template <class Precision = test::ExactFp32>
struct Learning {
  using Param = typename Precision::Param;

  static sl::Model<> model() {
    sl::Model made;
    made.add("matrix", {13, 11}, sl::init::Ones{});
    made.add("bias", {3}, sl::init::Ones{});
    return made;
  }

  Learning(Group const& group, std::optional<Index> samples, sl::TrainerOptions const& options,
           sl::SamplerOptions const& order = {})
      : world{group},
        loss{test::upload(group, std::vector{0.0F})},
        fsdp{group, model(), sl::wrap::None{}},
        sampler{samples, order},
        trainer{fsdp, sampler, passes(), options} {}

  sl::Passes passes() {
    auto const forward = [this](sl::Batch const& batch) -> sl::MicroBatch {
      fsdp.idle(sl::Pass::forward, world.stream());
      if (batch.samples[0] >= end_of_stream) return {0};
      mean = 0;
      for (Index const sample : batch.samples)
        mean += static_cast<float>(sample) / static_cast<float>(batch.samples.size());
      test::upload(world, loss.data(), std::vector{mean});
      return {static_cast<float>(batch.samples.size()), loss.data()};
    };
    auto const backward = [this](sl::Batch const& batch) {
      float const noise = sl::RandomKey{1, "noise"}.fork(batch.step).uniform(batch.number);
      fsdp.backward({}, world.stream(), [&](auto weights, auto gradients) {
        sl::for_each(world.stream(), std::ssize(gradients.flat()),
                     Pull<Param>{weights.flat().data(), gradients.flat().data(), mean + noise,
                                 batch.loss_scale});
      });
    };
    return {forward, backward};
  }

  Group world;
  Index end_of_stream = 1000;
  float mean = 0;
  sl::Buffer<float, test::Place> loss;
  sl::FullySharded<Precision, test::Place> fsdp;
  sl::Sampler sampler;
  sl::Trainer<test::Place> trainer;
};

struct Recorder final : sl::TrainerCallback {
  void train_begin(sl::Training& /*training*/) override { text += '{'; }
  void epoch_begin(sl::Training& training) override {
    text += std::to_string(training.epoch()) + '[';
  }
  void batch_begin(sl::Training& /*training*/) override { text += 'b'; }
  void batch_end(sl::Training& training) override {
    text += std::to_string(int(training.batch_loss()));
  }
  void step_begin(sl::Training& training) override {
    text += '<' + std::to_string(training.step());
  }
  void step_end(sl::Training& training) override {
    text += std::to_string(training.step()) + '>';
    rates.push_back(training.report().lr);
    then(training);
  }
  void epoch_end(sl::Training& /*training*/) override { text += ']'; }
  void train_end(sl::Training& /*training*/) override { text += '}'; }

  std::string text;
  std::vector<double> rates;
  std::function<void(sl::Training&)> then = [](sl::Training& /*training*/) {};
};

}  // namespace

TEST_CASE("the trainer's loop calls its hooks in order, and weighs a short last step truly") {
  test::once_on_ranks(2, [](Group& world) {
    Learning<> run{world, 5, {.accumulation = 2, .no_sync = true}, {.shuffle = false}};
    Recorder recorder;
    run.trainer.add(recorder);
    CHECK(run.trainer.train(3, 1, 3) == std::vector{1.5, 4.0, 1.5});
    CHECK(recorder.text ==
          (world.rank() == 0 ? "{0[b0b2<01>b4<12>]1[b0b2<23>]}" : "{0[b1b3<01><12>]1[b1b3<23>]}"));
    CHECK(run.trainer.evaluate(5, run.passes().forward) == 2);

    Learning<> cut{world, 100, {}, {.shuffle = false}};
    CHECK(cut.trainer.train(2, 1, {}, 2) == std::vector{0.5, 2.5, 0.5, 2.5});

    Learning<> stream{world, std::nullopt, {.accumulation = 2}};
    stream.end_of_stream = 6;
    CHECK(stream.trainer.train(2) == std::vector{1.5, 4.5, 1.5, 4.5});
  });
}

TEST_CASE("the trainer's schedule counts optimizer steps, and only matrices decay") {
  test::once_on_ranks(2, [](Group& world) {
    auto const rates = [&](sl::TrainerOptions const& options) {
      Learning<> run{world, 11, options};
      Recorder recorder;
      run.trainer.add(recorder);
      run.trainer.train(2);
      return recorder.rates;
    };
    std::vector const cosine = rates({.accumulation = 2, .lr = 1, .warmup_steps = 2});
    CHECK(cosine.size() == 6);
    for (std::size_t i = 0; double const rate : {0.5, 1.0, 1.0, 0.8536, 0.5, 0.1464}) {
      CHECK(cosine.at(i++) == doctest::Approx(rate).epsilon(1e-4));
    }
    CHECK(std::ranges::equal(
        cosine,
        std::span<double const>{rates({.lr = 1, .warmup_steps = 2, .total_steps = 6})}.first(6)));
    CHECK(rates({.global_batch = 11, .lr = 2, .use_warmup_cosine = false}) ==
          std::vector{2.0, 2.0});
    auto const own = [](double base, Index step) { return base + static_cast<double>(step); };
    CHECK(rates({.global_batch = 11, .lr = 2, .schedule = own}) == std::vector{2.0, 3.0});
    check_throws<sl::UsageError>([&] { rates({.warmup_steps = 1, .schedule = own}); },
                                 {"two schedules"});
    check_throws<sl::MismatchError>([&] { rates({.accumulation = 1 + world.rank()}); },
                                    {"samples in a step"});

    Learning<> run{world, 2, {.lr = 0.5, .weight_decay = 0.5}};
    run.trainer.train();
    CHECK(run.trainer.report().updates == 1);
    std::vector<float> seen;
    run.fsdp.forward({}, world.stream(),
                     [&](auto weights) { seen = test::download(world, weights.flat()); });
    CHECK(seen[192] - seen[0] == doctest::Approx(0.25));

    sl::Sgd sgd{run.fsdp, {.lr = 3}, sl::WarmupCosine{3, 5}};
    sl::Sampler sampler{2};
    sl::Trainer ready{run.fsdp, sgd, sampler, run.passes()};
    ready.train();
    CHECK(ready.report().lr == 1);
  });
}

TEST_CASE("a run's length is max_steps, or its epochs' steps, or 10,000 steps an epoch") {
  test::once_on_ranks(1, [](Group& world) {
    // The warm-up is a tenth of that, and the first step has one part of the default rate.
    auto const length = [&](std::optional<Index> samples, std::optional<Index> max_steps,
                            std::optional<Index> steps_per_epoch) {
      Learning<> run{world, samples, {}};
      Recorder recorder;
      recorder.then = [](sl::Training& training) { training.request_stop(); };
      run.trainer.add(recorder);
      run.trainer.train(2, 1, max_steps, steps_per_epoch);
      CHECK((run.trainer.report().clip_factor == 1 && run.trainer.report().loss_scale == 1));
      CHECK(run.trainer.perplexity() == std::exp(samples ? 20.0 : 0.0));
      return std::lround(10 * 3e-4 / recorder.rates.at(0));
    };
    CHECK(length(900, 30, 40) == 30);
    CHECK(length(900, {}, 40) == 80);
    CHECK(length(900, {}, {}) == 1800);
    CHECK(length({}, {}, {}) == 20'000);
  });
}

TEST_CASE("an evaluation sees the averaged weights") {
  test::once_on_ranks(2, [](Group& world) {
    Learning<> run{world, 2, {.lr = 0.5, .ema = sl::EmaOptions{0.75, false}}};
    run.trainer.train();
    auto const first_weight = [&](sl::Batch const& /*batch*/) -> sl::MicroBatch {
      run.fsdp.forward({}, world.stream(), [&](auto weights) {
        test::Place::copy(run.loss.data(), weights.flat().data(), sizeof(float), world.stream());
      });
      return {1, run.loss.data()};
    };
    float const change = test::first_of<float>(run.fsdp, "matrix") - 1;
    CHECK(std::abs(change) == doctest::Approx(0.5));
    CHECK(run.trainer.evaluate(2, first_weight) == doctest::Approx(1 + change / 4));
  });
}

TEST_CASE("a run that is resumed on other ranks, from any view, ends in the same state") {
  using Half = sl::MixedPrecision<sl::fp16, float, sl::Ordered>;
  test::ScratchFolder const folder;
  auto const run = [&](int ranks, char const* name, sl::ViewKind view, Index steps) {
    test::once_on_ranks(ranks, [&](Group& world) {
      Learning<Half> learning{world,
                              23,
                              {.global_batch = 5,
                               .loss_scaler = {.growth_interval = 2},
                               .clip = {1},
                               .lr = 0.1,
                               .warmup_steps = 3,
                               .total_steps = 10,
                               .ema = sl::EmaOptions{0.9}},
                              {.micro_batch = 2, .seed = 4}};
      sl::Checkpoints checkpoints{world, folder.path() / name, {.every = 0, .view = view}};
      learning.trainer.add(checkpoints);
      checkpoints.resume(learning.trainer);
      learning.trainer.train(3, 1, steps, 4);
      if (steps < 10) return;
      CHECK(learning.trainer.report().updates > 4);
      CHECK(learning.trainer.report().updates < 10);  // the scale overflowed
      sl::export_weights(world, folder.path() / name / "all", learning.trainer.state());
    });
    std::ostringstream bytes;
    bytes << std::ifstream{folder.path() / name / "all" / "model.safetensors"}.rdbuf();
    return bytes.str();
  };
  std::string const expected = run(1, "unbroken", sl::ViewKind::sharded, 10);
  CHECK(expected.find("matrix.ema") != std::string::npos);
  for (auto const& [name, view] : {std::pair{"sharded", sl::ViewKind::sharded},
                                   {"local", sl::ViewKind::local},
                                   {"full", sl::ViewKind::full}}) {
    run(3, name, view, 6);
    CHECK(run(2, name, view, 10) == expected);
  }
}

TEST_CASE("a schedule ends with the run, even if steps grow after a resume") {
  test::ScratchFolder const folder;
  test::once_on_ranks(1, [&](Group& world) {
    Learning<> first{world, 40, {.lr = 1}};
    first.trainer.train(1, 1, 20);
    first.trainer.save(folder.path() / "half");
    Learning<> second{world, 40, {.accumulation = 4, .lr = 1}};
    second.trainer.load(folder.path() / "half");
    CHECK(second.trainer.train(1).size() == 5);
    CHECK(second.trainer.last_step() == 25);
    CHECK(second.trainer.report().lr > 0);
  });
}

TEST_CASE("a stop spans the stages of a pipeline") {
  test::once_on_ranks(2, [](Group& world) {
    sl::Mesh const mesh{world, {{"pipeline", 2}}};
    Learning<> stage{mesh.slice("pipeline"), 9, {}};
    stage.trainer.optimizer().use(mesh);
    Recorder recorder;
    recorder.then = [&](sl::Training& training) {
      if (world.rank() == 1 && training.step() == 3) training.request_stop();
    };
    stage.trainer.add(recorder);
    CHECK(stage.trainer.train().size() == 3);
  });
}

TEST_CASE("stock callbacks validate, stop early, keep the best and log") {
  test::ScratchFolder const folder;
  test::once_on_ranks(2, [&](Group& world) {
    Learning<> run{world, 100, {}};
    std::array const losses{5.0F, 3.0F, 2.95F, 4.0F};
    auto const scripted = [&](sl::Batch const& batch) {
      sl::MicroBatch const result = run.passes().forward(batch);
      test::upload(world, run.loss.data(), std::vector{losses.at(batch.step / 2 - 1)});
      return result;
    };
    check_throws<sl::MismatchError>(
        [&] { sl::Checkpoints{world, folder.path() / "run", {.keep_best = world.rank() == 0}}; },
        {"the options of checkpoints", "keep_best 1", "keep_best 0"});
    sl::Checkpoints checkpoints{world, folder.path() / "run", {.every = 5, .keep_last = 1}};
    sl::EarlyStopping stopping{{.patience = 2, .min_delta = 0.1}};
    sl::JsonLines log{world, folder.path() / "log"};
    sl::Throughput throughput{"samples", false};
    sl::Validation validation{3, scripted, 2};
    for (sl::TrainerCallback* const each : std::initializer_list<sl::TrainerCallback*>{
             &checkpoints, &stopping, &log, &throughput, &validation}) {
      run.trainer.add(*each);
    }
    CHECK(run.trainer.train(1, 3).size() == 8);
    CHECK((run.trainer.was_stopped() && !run.trainer.was_interrupted() && throughput.rate() > 0));
    CHECK(checkpoints.folder().best() == 6);
    CHECK(!exists(checkpoints.folder().path_of(5)));
    log.close();
    std::vector<std::string> lines;
    std::ifstream file{folder.path() / "log"};
    for (std::string line; std::getline(file, line);) lines.push_back(line);
    CHECK(lines.size() == 5);
    test::check_message(lines.at(2), {R"({"step":4,)", R"("loss":)", R"("validation_loss":3.0})"});

    Learning<> fresh{world, 100, {}};
    fresh.trainer.add(checkpoints);
    check_throws<sl::UsageError>([&] { fresh.trainer.train(); }, {"step-8", "earlier run"});
    CHECK(checkpoints.resume(fresh.trainer) == 8);  // it lacks a callback that has state
    fresh.trainer.load(checkpoints.folder().path_of(6));
    check_throws<sl::UsageError>([&] { fresh.trainer.train(); }, {"step-8", "past step 6"});
  });
}

TEST_CASE("by default a run validates every 500 steps, saves every 1000 and has a patience of 5") {
  test::ScratchFolder const folder;
  test::once_on_ranks(1, [&](Group& world) {
    Learning<> run{world, 10'000, {}};
    sl::Validation validation{1, run.passes().forward};  // its loss never changes
    sl::EarlyStopping stopping;
    sl::Checkpoints checkpoints{world, folder.path()};
    Recorder recorder;
    int log_steps = 0;
    recorder.then = [&](sl::Training& training) { log_steps += training.is_log_step(); };
    for (sl::TrainerCallback* const each : std::initializer_list<sl::TrainerCallback*>{
             &validation, &stopping, &checkpoints, &recorder})
      run.trainer.add(*each);
    CHECK(run.trainer.train().size() == 3000);
    CHECK(log_steps == 300);
    CHECK(sl::detail::list_folder(folder.path()) ==
          std::vector<std::string>{".shardlib.lock", "step-1000", "step-2000", "step-3000",
                                   "step-500"});
    CHECK(sl::CheckpointOptions{}.keep_last == 5);
  });
}

TEST_CASE("one rank's request or signal stops all ranks at one step, which is saved") {
  sl::StopSignals const signals;
  for (bool const by_signal : {false, true}) {
    test::ScratchFolder const folder;
    test::once_on_ranks(3, [&](Group& world) {
      Learning<> run{world, 100, {.stop_signals = world.rank() == 2 ? &signals : nullptr}};
      sl::Checkpoints checkpoints{world, folder.path(), {.at_end = false}};
      Recorder recorder;
      recorder.then = [&](sl::Training& training) {
        if (world.rank() != 2 || training.step() != 4) return;
        by_signal ? static_cast<void>(std::raise(SIGUSR1)) : training.request_stop();
      };
      run.trainer.add(checkpoints);
      run.trainer.add(recorder);
      CHECK(run.trainer.train(5).size() == 4);
      CHECK(run.trainer.was_interrupted() == by_signal);
      CHECK(recorder.text.ends_with("4>]}"));
      CHECK(checkpoints.folder().newest() == 4);
    });
  }
}

TEST_CASE("a configuration chooses the compile-time policies") {
  test::once_on_ranks(2, [](Group& world) {
    auto const made = [&](std::map<std::string, std::string> const& entries) {
      auto const config = sl::ShardingConfig::parse(entries);
      auto const fsdp = sl::make_sharded<sl::bf16>(world, Learning<>::model(), config);
      return std::pair{fsdp->shard_ranks(), fsdp->shards().front().memory};
    };
    CHECK(made({{"param_dtype", "bf16"}, {"use", "false"}}) == std::pair{1, test::Place::memory});
    CHECK(made({{"mixed_precision_policy", "bf16"}, {"cpu_offload", "true"}}) ==
          std::pair{2, test::Host::memory});
    check_throws<sl::UsageError>([&] { made({}); }, {"param_dtype is float32", "bfloat16"});
    check_throws<sl::UsageError>([&] { Learning<test::Bf16>{world, 1, {.use_amp = false}}; },
                                 {"FullPrecision"});
  });
}
