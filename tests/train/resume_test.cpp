// Whatever decides the next step is state.

#include <shardlib/checkpoint/state_dict.hpp>
#include <shardlib/optim/best_state.hpp>
#include <shardlib/tensor/create.hpp>
#include <shardlib/train/checkpoints.hpp>
#include <shardlib/train/json_lines.hpp>
#include <shardlib/train/trainer.hpp>

#include "checkpoint/fixtures.hpp"
#include "train/lone.hpp"

namespace test {
namespace {

void flip_last_byte(Group const& world, fs::path const& checkpoint) {
  world.host().together("a test", [&] {
    if (world.rank() != 0) return;
    fs::path const file = checkpoint / "shard-00002-model-00001-of-00001.safetensors";
    std::string bytes = content_of(file);
    bytes.back() ^= 1;
    put(file, bytes);
  });
}

TEST_CASE_FIXTURE(
    ScratchFolder,
    "a load that meets damage leaves its state untouched, or unusable until one succeeds") {
  once_on_ranks(2, [&](Group& world) {
    for (Index const size : {200, 700'000}) {
      Lone saved{world, "w", 0.1, size};
      std::vector own(3, 1.0F);
      saved.step();
      sl::State const state{sl::replicated("a", own), saved.state()};
      for (char const* const name : {"sound", "damaged"}) sl::save(world, path() / name, state);
      flip_last_byte(world, path() / "damaged");
      own.assign(3, 2);
      saved.step();
      check_throws<sl::FileError>([&] { sl::load(world, path() / "damaged", state); },
                                  {"checksum"});
      CHECK(own == std::vector(3, 2.0F));
      if (size == 200) {
        CHECK(saved.weight() == about(0.8));
        continue;
      }
      check_throws<sl::UsageError>([&] { saved.weight(); }, {"failed midway", "'w'"});
      check_throws<sl::UsageError>([&] { sl::save(world, path() / "worse", state); },
                                   {"failed midway"});
      sl::load(world, path() / "sound", saved.fsdp, {.strict = false});
      CHECK(saved.weight() == about(0.9));
      check_throws<sl::UsageError>([&] { sl::step(saved.adamw, sl::NoClip{}); }, {"failed midway"});
      sl::load(world, path() / "sound", state);
      CHECK(saved.step() == about(-0.1));
    }
  });
}

TEST_CASE_FIXTURE(ScratchFolder, "saved rates follow their groups into another order") {
  once_on_ranks(2, [&](Group& world) {
    sl::SgdOptions options{
        .lr = 1, .groups = {{sl::name_contains("a"), 0.5}, {sl::name_contains("b"), 0.125}}};
    Ones ones{world};
    {
      sl::Sgd first{ones.fsdp, options};
      first.set_rates([](double base) { return std::min(base, 0.25); });
      sl::save(world, path() / "run", first);
    }
    std::swap(options.groups[0], options.groups[1]);
    sl::Sgd second{ones.fsdp, options};
    sl::load(world, path() / "run", second);
    for (std::size_t const unit : {2, 1}) ones.give(1, sl::Unit{unit});
    sl::step(second, sl::NoClip{}, ones.stream);
    CHECK((ones.weight({1}) == 0.75 && ones.weight({2}) == 0.875));
  });
}

TEST_CASE_FIXTURE(ScratchFolder, "a change of rates is state, and so is what is frozen") {
  once_on_ranks(2, [&](Group& world) {
    Lone first{world};
    sl::save(world, path() / "plain", first.state());
    first.adamw.set_rates([](double base) { return base / 10; });
    sl::save(world, path() / "slow", first.state());
    first.fsdp.set_frozen(sl::name_contains("w"));
    sl::save(world, path() / "frozen", first.state());
    auto const resumed = [&](char const* name, double lr) {
      Lone second{world, "w", lr};
      sl::load(world, path() / name, second.state());
      return second.step();
    };
    CHECK(resumed("slow", 0.1) == about(-0.01));
    CHECK(resumed("slow", 0.5) == about(-0.05));
    CHECK(resumed("plain", 0.5) == about(-0.5));
    CHECK(resumed("frozen", 0.1) == 0);
    CHECK(first.step() == 0);
    sl::load(world, path() / "plain", first.state());
    CHECK(first.step() == about(-0.1));
  });
}

TEST_CASE_FIXTURE(ScratchFolder,
                  "a sampler refuses the position of another order, unless it is asked") {
  once_on_ranks(1, [&](Group& world) {
    sl::Sampler first{20};
    first.begin_step(4, 1);
    sl::save(world, path() / "sampler", first.state());
    auto const resumed = [&](Index samples, sl::SamplerOptions const& options) {
      sl::Sampler second{samples, options};
      sl::load(world, path() / "sampler", second.state());
      return second.position();
    };
    check_throws<sl::FileError>([&] { resumed(70, {}); },
                                {"20 samples", "70 samples", "accepts_other_order"});
    check_throws<sl::FileError>([&] { resumed(20, {.seed = 1}); }, {"seed 0", "seed 1"});
    CHECK(resumed(20, {.micro_batch = 2}) == 4);
    CHECK(resumed(70, {.accepts_other_order = true}) == 4);
  });
}

TEST_CASE_FIXTURE(ScratchFolder, "a cast rounds only weights") {
  once_on_ranks(2, [&](Group& world) {
    Lone model{world};
    sl::BestState best{model.fsdp};
    best.offer(2.007);
    sl::save(world, path() / "cast", sl::cast_to(sl::DType::bfloat16, {model.state(), best}));
    sl::load(world, path() / "cast", {model.state(), best});
    CHECK(best.offer(2.003));
  });
  sl::TensorFiles const files{path() / "cast"};
  for (char const* const name : {"w", "w.best"}) CHECK(files.at(name).dtype == sl::DType::bfloat16);
  CHECK(files.at("w.exp_avg_sq").dtype == sl::DType::float32);
}

TEST_CASE_FIXTURE(ScratchFolder, "what belongs to a tensor follows its name, and its ties") {
  auto const strip = [](std::string const& name) {
    return name.starts_with("module.") ? name.substr(7) : name;
  };
  auto const exact = [](std::string const& name) { return name == "module.w" ? "v" : name; };
  once_on_ranks(2, [&](Group& world) {
    Lone saved{world, "module.w", 0.1, 5, "module.head"};
    for (int step = 0; step < 9; ++step) saved.step();
    sl::save(world, path() / "long", saved.state());
    sl::save(world, path() / "short", sl::renamed(saved.state(), strip));
    auto const next_update = [&](char const* folder, char const* name, char const* alias,
                                 sl::LoadOptions const& options) {
      Lone loaded{world, name, 0.1, 5, alias};
      sl::load(world, path() / folder, loaded.state(), options);
      CHECK(first_of<Index>(loaded.adamw, std::string{"adamw.updates."} + name) == 9);
      return loaded.step();
    };
    CHECK(next_update("long", "w", "head", {.rename = strip}) == about(-0.1));
    CHECK(next_update("long", "head", "w", {.rename = strip}) == about(-0.1));
    CHECK(next_update("long", "v", "module.head", {.rename = exact}) == about(-0.1));
    CHECK(next_update("short", "w", "head", {}) == about(-0.1));
    // An earlier version left the count's name as it was.
    auto const unstripped = [](std::string const& name) {
      return name == "adamw.updates.w" ? "adamw.updates.module.w" : name;
    };
    sl::load(world, path() / "short", sl::renamed(saved.state(), strip), {.rename = unstripped});

    auto const no_counts = [](std::string const& name) {
      return name.starts_with("adamw.") ? std::nullopt : std::optional{name};
    };
    check_throws<sl::FileError>(
        [&] { next_update("short", "w", "head", {.strict = false, .rename = no_counts}); },
        {"'w.exp_avg'", "'adamw.updates.w'"});
    Lone headless{world, "w", 0.1, 5, "head"};
    sl::load(world, path() / "short", headless.state(), {.drop = [](std::string const& name) {
               return name.starts_with("w") || name == "head";
             }});
    CHECK(headless.step() == about(-0.1));
  });
}

/// It has a member that the library's own sources have.
struct OwnReplica {
  using Place = sl::Cpu;
  [[nodiscard]] std::span<sl::Shard const> shards() const { return {&shard, 1}; }
  static void begin_access(Stream /*stream*/) {}
  static void end_write(Stream /*stream*/) {}
  static bool has_pending_gradients() { return false; }
  sl::Shard shard;
};

TEST_CASE_FIXTURE(ScratchFolder, "the replicas of any source of the user's are compared") {
  once_on_ranks(2, [&](Group& world) {
    sl::TensorInfo const info{"own", {1}};
    auto number = static_cast<float>(world.rank());
    OwnReplica source{{.tensor = &info,
                       .box = sl::Box::whole({1}),
                       .part = {0, 1},
                       .data = &number,
                       .primary = world.rank() == 0}};
    check_throws<sl::MismatchError>([&] { sl::save(world, path() / "own", source); },
                                    {"different values of 'own'"});
  });
}

TEST_CASE_FIXTURE(ScratchFolder, "an average that has had no update follows a load") {
  put(path() / "five", file_with({{"w", "F32", "[5]", raw(std::vector(5, 5.0F))}}));
  once_on_ranks(2, [&](Group& world) {
    Lone model{world};
    sl::Sampler sampler{4};
    sl::Trainer trainer{
        model.fsdp, model.adamw, sampler, model.passes(), {.ema = sl::EmaOptions{}}};
    sl::Ema own{model.fsdp, {.unbiased = false}};
    sl::load(world, path() / "five", model.fsdp);
    CHECK(trainer.evaluate(2, model.passes().forward) == 5);
    CHECK(own.swapped_in({}, [&] { return model.weight(); }) == 5);
  });
}

TEST_CASE_FIXTURE(ScratchFolder, "a trainer keeps a loaded average only if that has had updates") {
  put(path() / "five", file_with({{"w", "F32", "[5]", raw(std::vector(5, 5.0F))}}));
  once_on_ranks(2, [&](Group& world) {
    for (bool const is_updated : {false, true}) {
      Lone earlier{world};
      sl::Ema average{earlier.fsdp};
      if (is_updated) average.update();
      sl::save(world, path() / "average", average);

      Lone model{world};
      sl::Sampler sampler{4};
      sl::Trainer trainer{
          model.fsdp, model.adamw, sampler, model.passes(), {.ema = sl::EmaOptions{}}};
      sl::load(world, path() / "five", model.fsdp);
      sl::load(world, path() / "average", *trainer.ema());
      trainer.train(0);
      CHECK(trainer.evaluate(2, model.passes().forward) == (is_updated ? 1 : 5));
    }
  });
}

TEST_CASE("a pass that throws costs a trainer no samples, and its schedule scales set_rates") {
  once_on_ranks(1, [](Group& world) {
    Lone model{world};
    sl::Sampler sampler{4};
    int passes = 0;
    auto const backward = [&](sl::Batch const& /*batch*/) {
      if (++passes == 2) model.fsdp.begin_backward_pass({}, {});
      model.backward();
    };
    sl::Trainer trainer{
        model.fsdp,
        model.adamw,
        sampler,
        {model.passes().forward, backward},
        {.accumulation = 2, .schedule = [](double base, Index /*updates*/) { return base / 2; }}};
    check_throws<sl::UsageError>([&] { trainer.train(); }, {"count twice"});
    model.adamw.set_rates([](double base) { return base / 10; });
    CHECK(trainer.train().size() == 2);
    CHECK((trainer.report().total_weight == 2 && trainer.report().lr == about(0.005)));
  });
}

TEST_CASE_FIXTURE(ScratchFolder, "a log is that of an unbroken run after a kill, or a full disk") {
  auto const run = [&](char const* name, Index steps, fs::path const& log) {
    once_on_ranks(1, [&](Group& world) {
      Lone model{world};
      sl::Sampler sampler{9};
      sl::Trainer trainer{model.fsdp, model.adamw, sampler, model.passes(), {.total_steps = 9}};
      sl::Checkpoints checkpoints{world, path() / name, {.every = 3, .at_end = false}};
      trainer.add(checkpoints);
      checkpoints.resume(trainer);
      sl::JsonLines lines{world, log};
      trainer.add(lines);
      trainer.train(1, 1, steps);
      if (fs::is_symlink(log)) check_throws<sl::FileError>([&] { lines.close(); }, {"No space"});
    });
  };
  run("unbroken", 9, path() / "expected");
  fs::path const log = path() / "log";
  run("killed", 5, log);
  put(log, content_of(log) + "{\"st");
  run("killed", 9, log);
  CHECK(content_of(log) == content_of(path() / "expected"));

  // Version 0.1 wrote a space after each colon. Its lines are cut back to the checkpoint too.
  fs::remove(log);
  run("older", 5, log);
  std::string text;
  for (char const c : content_of(log)) text += c == ':' ? ": " : std::string{c};
  put(log, text);
  run("older", 9, log);
  text = content_of(log);
  CHECK(std::erase(text, ' ') > 0);
  CHECK(text == content_of(path() / "expected"));

  fs::remove(log);
  fs::create_symlink("/dev/full", log);
  run("full", 4, log);
  fs::remove(log);
  put(log, content_of(path() / "expected").substr(0, 100));
  run("full", 9, log);
  CHECK(content_of(log) == content_of(path() / "expected"));
}

}  // namespace
}  // namespace test
