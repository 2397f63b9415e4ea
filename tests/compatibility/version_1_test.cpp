// Stored data always opens. Version 0.1 wrote checkpoint_v1/ and plan_v1.json, as the last case of
// this file does. Never write them again.

#include <algorithm>
#include <array>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common.hpp"

namespace pin {
namespace {

constexpr sl::Index samples = 12;
constexpr sl::Index step_samples = 6;
constexpr sl::Index saved_steps = 3;

/// The shuffled order of two epochs and a half, which a resumed run must go on with.
constexpr std::array<sl::Index, 30> order{2, 6, 3, 4,  7, 10, 8,  5, 1, 9, 0, 11, 2,  7, 5,
                                          6, 9, 3, 11, 0, 4,  10, 8, 1, 5, 8, 7,  10, 4, 3};

/// A sample pulls all trained weights, and one row of each table, towards this.
double target_of(sl::Index sample) { return static_cast<double>(sample) / 4; }
double slowing(double base, sl::Index updates) { return base / static_cast<double>(updates + 1); }

/// One element and its moments, by the published formula of AdamW.
struct ByHand {
  void update(double gradient, sl::Index step, double decay) {
    double const rate = slowing(0.25, step);
    exp_avg = 0.9 * exp_avg + 0.1 * gradient;
    exp_avg_sq = 0.99 * exp_avg_sq + 0.01 * gradient * gradient;
    double const first = exp_avg / (1 - std::pow(0.9, step + 1));
    double const second = exp_avg_sq / (1 - std::pow(0.99, step + 1));
    weight = weight * (1 - rate * decay) - rate * first / (std::sqrt(second) + 1e-8);
  }

  double weight;
  double exp_avg = 0;
  double exp_avg_sq = 0;
};

/// In a step, the mean gradient of an element in `row` of a table with so many `rows`, if a sample
/// looks it up. A dense tensor is a table of one row.
std::optional<double> gradient_at(double weight, sl::Index step, sl::Index row, sl::Index rows) {
  std::optional<double> mean;
  for (sl::Index const sample : std::span{order}.subspan(step * step_samples, step_samples)) {
    if (sample % rows == row) mean = mean.value_or(0) + (weight - target_of(sample)) / step_samples;
  }
  return mean;
}

/// What the floating tensors of the run hold after some steps, found without the library.
class Expected {
 public:
  explicit Expected(sl::Index steps) : steps_{steps} {
    add_dense("embed.weight", 80, {-1, 1.0F / 128});
    add_dense("block.weight", 189, {4, 1.0F / 64});
    add_dense("block.bias", 9, {-2, 0.125});
    tensors["head.weight"] = tensors["embed.weight"];
    tensors["block.fixed"] = {10, 11, 12, 13, 14};
    tensors["seen"] = {static_cast<double>(steps), 7};
    // The mean of 1, 2, ... `steps`, in which each counts twice as much as the one before.
    double const power = std::pow(2, steps);
    tensors["seen.ema"] = {(static_cast<double>(steps - 1) * power + 1) / (power - 1), 7};
    for (sl::Index row = 0; row < samples; ++row) add_user(row);
    for (sl::Index row = 0; row < 5; ++row) add_item(row);
  }

  std::map<std::string, std::vector<double>> tensors;

 private:
  void add(std::string const& name, ByHand const& element) {
    tensors[name].push_back(element.weight);
    tensors[state_prefix(name) + ".exp_avg"].push_back(element.exp_avg);
    tensors[state_prefix(name) + ".exp_avg_sq"].push_back(element.exp_avg_sq);
  }
  static std::string state_prefix(std::string const& name) {
    return name == "items" ? "optimizer_2.items" : name;
  }

  void add_dense(std::string const& name, sl::Index count, Ramp start) {
    for (sl::Index i = 0; i < count; ++i) {
      ByHand element{start({}, i)};
      double sum = 0;
      double shares = 0;
      for (sl::Index step = 0; step < steps_; ++step) {
        element.update(gradient_at(element.weight, step, 0, 1).value_or(0), step, 0.1);
        sum = sum / 2 + element.weight;
        shares = shares / 2 + 1;
      }
      add(name, element);
      tensors[name + ".ema"].push_back(sum / shares);
    }
  }

  /// By row-wise Adagrad.
  void add_user(sl::Index row) {
    std::array<double, 2> weights{start_of("users", 2 * row), start_of("users", 2 * row + 1)};
    double sum = 0;
    for (sl::Index step = 0; step < steps_; ++step) {
      std::array const gradients{gradient_at(weights[0], step, row, samples).value_or(0),
                                 gradient_at(weights[1], step, row, samples).value_or(0)};
      sum += (gradients[0] * gradients[0] + gradients[1] * gradients[1]) / 2;
      for (int const i : {0, 1})
        weights[i] -= slowing(0.5, step) * gradients[i] / (std::sqrt(sum) + 1e-8);
    }
    for (double const weight : weights) tensors["users"].push_back(weight);
    tensors["optimizer_1.users.row_sum"].push_back(sum);
  }

  /// By Adam, on the steps that touch it.
  void add_item(sl::Index row) {
    for (sl::Index i = 8 * row; i < 8 * row + 8; ++i) {
      ByHand element{start_of("items", i)};
      for (sl::Index step = 0; step < steps_; ++step) {
        if (auto const gradient = gradient_at(element.weight, step, row, 5))
          element.update(*gradient, step, 0);
      }
      add("items", element);
    }
  }

  static double start_of(char const* table, sl::Index i) {
    return 4 + sl::RandomKey{1, table}.uniform(i);
  }

  sl::Index steps_;
};

/// With a `shift`, every tensor starts from other values than the saved run's did.
Model saved_model(float shift) {
  Model model;
  model.tie("head.weight", model.add("embed.weight", {10, 8}, Ramp{shift - 1, 1.0F / 128}));
  model.add("block.weight", {9, 21}, Ramp{shift + 4, 1.0F / 64});
  model.add("block.bias", {9}, Ramp{shift - 2, 0.125});
  model.freeze(model.add("block.fixed", {5}, Ramp{shift + 10}));
  model.add_buffer("seen", {2}, Ramp{shift, 7});
  model.mark("block", "Block");
  return model;
}

sl::Tables saved_tables(float shift) {
  sl::init::Uniform const init{shift + 4, shift + 5};
  return {{.name = "users", .rows = samples, .width = 2, .init = init},
          {.name = "items", .rows = 5, .width = 8, .init = init}};
}

sl::EmbeddingPlan plan_for(int ranks) {
  return {.ranks = ranks,
          .tables = {{"users", sl::TableSharding::row_wise},
                     {"items", sl::TableSharding::column_wise, {ranks - 1, 0}}}};
}

/// A model and two tables under one trainer, whose loss is half the squared distance to the target.
class Run {
 public:
  Run(World const& world, fs::path const& folder, float shift)
      : fsdp_{world, saved_model(shift), sl::wrap::ByKind{"Block"}},
        tables_{world, saved_tables(shift), plan_for(world.size()), {.seed = 1}},
        checkpoints{world, folder, {.saving = {.files = {{"config.json", "{}\n"}}}}} {
    trainer.keep(tables_);
    trainer.add(validation_);
    trainer.add(early_);
    trainer.add(checkpoints);
  }

  void train_until(sl::Index step) { trainer.train(sl::Training::endless, 1, step); }

  void check(sl::Index steps) {
    sl::StateDict const dict = sl::state_dict(trainer.group(), trainer.state(sl::ViewKind::full));
    Expected const expected{steps};
    for (auto const& [name, values] : expected.tensors) {
      auto const found = dict.tensors.at(name).view<float>();
      bool const matches = std::equal(found.begin(), found.end(), values.begin(), values.end(),
                                      [](double a, double b) { return a == about(b); });
      CHECK_MESSAGE(matches, name);
    }
    CHECK(trainer.step() == steps);
    CHECK(sampler_.epoch() * samples + sampler_.position() == steps * step_samples);
    CHECK(adamw_.last_report().read().updates == steps);
    CHECK(dict.values.at("callback.early_stopping.best") == "1.5");
    CHECK(dict.values.at("callback.checkpoints.lowest_loss") == "1.5");
  }

 private:
  sl::MicroBatch forward(sl::Batch const& batch) {
    Indices const ids{batch.samples[0], batch.samples[0] % 5};
    rows_ = lookup_.forward({Names{"users", "items"}, Indices{1, 1}, ids}).pooled();
    fsdp_.buffer<float>(seen_)[0] = static_cast<float>(batch.step + 1);
    return {};
  }

  void backward(sl::Batch const& batch) {
    auto const target = static_cast<float>(target_of(batch.samples[0]));
    auto const pull = [&](std::span<float const> weights, std::span<float> gradients) {
      for (std::size_t i = 0; i < gradients.size(); ++i) gradients[i] = weights[i] - target;
    };
    for (sl::Unit const unit : {fsdp_.unit("block"), fsdp_.root()}) {
      fsdp_.backward(unit, {},
                     [&](auto weights, auto gradients) { pull(weights.flat(), gradients.flat()); });
    }
    pull(rows_.span(), lookup_.gradients().pooled().span());
    lookup_.backward();
  }

  sl::FullySharded<> fsdp_;
  sl::ShardedTables<> tables_;
  sl::TensorId seen_{4};
  sl::Lookup<> lookup_{tables_};
  sl::TensorView<float const> rows_;
  sl::AdamW<> adamw_{fsdp_, {.lr = 0.25, .beta2 = 0.99, .weight_decay = 0.1}};
  sl::SparseOptimizer<> adagrad_{tables_, {}, {.lr = 0.5, .only = sl::name_contains("users")}};
  sl::SparseOptimizer<sl::rows::Adam> adam_{
      tables_, {.beta2 = 0.99}, {.lr = 0.25, .only = sl::name_contains("items")}};
  sl::Sampler sampler_{samples, {.seed = 2}};
  float held_out_loss_ = 1.5;
  sl::Validation validation_{
      step_samples, [this](sl::Batch const&) { return sl::MicroBatch{1, &held_out_loss_}; },
      saved_steps};
  sl::EarlyStopping early_;

 public:
  sl::Checkpoints checkpoints;
  sl::Trainer<> trainer{
      fsdp_,
      {&adamw_, &adagrad_, &adam_},
      sampler_,
      {[this](sl::Batch const& batch) { return forward(batch); },
       [this](sl::Batch const& batch) { backward(batch); }},
      {.global_batch = step_samples, .schedule = slowing, .ema = sl::EmaOptions{.decay = 0.5}}};
};

/// What that run has none of: the local and full views, SGD, a loss scaler, a snapshot, a cast and
/// a rank's own state.
struct Extras {
  Extras(World const& world, float shift)
      : fsdp{world, saved_model(shift), sl::wrap::None{}},
        scaler{world, {.initial_scale = 8 + shift}},
        own{world.rank() + static_cast<sl::Index>(shift)} {}

  sl::State state() {
    return {sl::LocalView{fsdp}, sgd, sl::FullView{sl::cast_to(sl::DType::bfloat16, best)}, scaler,
            sl::per_rank("own", own)};
  }

  sl::FullySharded<> fsdp;
  sl::Sgd<> sgd{fsdp, {.lr = 0.5, .momentum = 0.5}};
  sl::BestState<> best{fsdp};
  sl::LossScaler<> scaler;
  Indices own;
};

fs::path version_1(char const* name) { return fs::path{CHECKPOINT_V1} / name; }

TEST_CASE("a run of version 1 loads whole, and goes on") {
  sl::TensorFiles const files{version_1("run/step-3")};
  files.verify();
  CHECK(files.saving_ranks() == 3);
  for (int const ranks : {1, 2}) {
    test::ScratchFolder const scratch;
    fs::copy(version_1("run"), scratch.path() / "run", fs::copy_options::recursive);
    on_ranks(ranks, [&](World& world) {
      Run strict{world, scratch.path() / "run", 50};
      CHECK(sl::load(world, files, strict.trainer.state(), {.strict = true}).unexpected.empty());
      strict.check(saved_steps);

      Run run{world, scratch.path() / "run", 50};
      CHECK(run.checkpoints.resume(run.trainer) == saved_steps);
      CHECK(run.checkpoints.folder().best() == saved_steps);
      run.train_until(5);
      run.check(5);
    });
  }
}

TEST_CASE("the other states of version 1 load") {
  on_ranks(3, [](World& world) {
    Extras extras{world, 50};
    sl::load(world, version_1("extras"), extras.state());
    CHECK(extras.own[0] == world.rank());
    CHECK(extras.scaler.read() == 8);
    CHECK(extras.best.metric() == 0.75);
    CHECK(whole(world, extras.best, "block.bias.best")[8] == -1);
    CHECK(whole(world, extras.fsdp, "block.fixed")[4] == 14);
    CHECK(whole(world, extras.fsdp, "block.weight")[128] == 6 - 0.5 * 2);
    give_gradient(extras.fsdp, 2);
    CHECK(sl::step(extras.sgd, sl::NoClip{}).read().updates == 2);
    CHECK(whole(world, extras.fsdp, "block.weight")[128] == 5 - 0.5 * (0.5 * 2 + 2));
  });
}

/// With every key, and every sharding, that a saved plan can have.
sl::EmbeddingPlan full_plan() {
  using enum sl::TableSharding;
  return {.ranks = 4,
          .tables = {{"small", data_parallel},
                     {"a \"quoted\" name", table_wise, {3}},
                     {"users", row_wise},
                     {"items", column_wise, {2, 0}},
                     {"near", table_row_wise, {2, 3}}},
          .forward = {sl::Wire::fp16, 0.5},
          .backward = {sl::Wire::bf16, 1024}};
}

TEST_CASE("plans of version 1 load") {
  CHECK(sl::load_plan(version_1("plan.json")) == plan_for(3));
  CHECK(sl::load_plan(version_1("../plan_v1.json")) == full_plan());

  test::ScratchFolder const scratch;
  for (auto const& [name, wire] : {std::pair{"fp8", sl::Wire::fp8},
                                   {"fp8_rowwise", sl::Wire::fp8_rowwise},
                                   {"int8", sl::Wire::int8}}) {
    std::ofstream{scratch.path() / name} << R"({"version": 1, "ranks": 1, "forward": ")" << name
                                         << "\"}";
    CHECK(sl::load_plan(scratch.path() / name).forward.wire == wire);
  }
}

TEST_CASE("saved runs go on with the same random numbers") {
  sl::RandomKey const key{7, "weight"};
  CHECK(key.bits(3) == 0xc10317601e1e298d);
  CHECK(key.fork(2).bits(3) == 0x8900bb1ed7087544);
  CHECK(key.uniform(3) == about(0.7539534));
  CHECK(key.normal(3) == about(1.2375802));
}

// Checkpoints have these names in their keys. The fixture has those of the other two rules.
static_assert(std::string_view{sl::rows::Sgd::name} == "sparse_sgd");
static_assert(std::string_view{sl::rows::Adagrad::name} == "adagrad");
static_assert(std::string_view{sl::rows::Adagrad::element_state[0]} == "sum");

// It writes below the current folder, and so never over the files that version 0.1 wrote.
TEST_CASE("how checkpoint_v1 was written" * doctest::skip()) {
  fs::path const folder = "checkpoint_v1";
  REQUIRE(fs::create_directory(folder));
  on_ranks(3, [&](World& world) {
    Run run{world, folder / "run", 0};
    run.train_until(saved_steps);
    run.check(saved_steps);

    Extras extras{world, 0};
    CHECK(extras.best.offer(0.75));
    give_gradient(extras.fsdp, 2);
    sl::step(extras.sgd, sl::NoClip{});
    sl::save(world, folder / "extras", extras.state());
  });
  sl::save_plan(folder / "plan.json", plan_for(3));
  sl::save_plan("plan_v1.json", full_plan());
}

}  // namespace
}  // namespace pin
