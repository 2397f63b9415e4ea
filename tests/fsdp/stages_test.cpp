#include <shardlib/optim/adamw.hpp>
#include <shardlib/optim/sgd.hpp>

#include <functional>
#include <set>
#include <vector>

#include "support/staged_engine.hpp"

namespace stages_test {

using namespace test;
using sl::Strategy;

void on_mesh(Degrees const& degrees, std::function<void(Mesh const&, Mesh const&)> const& body) {
  if (ranks_of(degrees) > rank_counts().back()) return;
  once_on_ranks(ranks_of(degrees), [&](Group& world) {
    body(mesh_with(world, degrees), mesh_with(alone_in(world).world(), {1, 1, 1, 1}));
  });
}

/// One step of plain gradient descent over seven micro-batches, against a loop in double precision.
void check_step(Mesh const& mesh, Mesh const& alone, int stages,
                sl::ShardingOptions const& options = {}, bool holds_back = false,
                float tolerance = 1e-5F) {
  StagedEngine engine{mesh, staged_model(stages), options};
  StagedEngine whole{alone, staged_model(stages)};
  Wholes expected = wholes_of(alone.world(), whole.fsdp);
  check_held(mesh.world(), engine.fsdp, expected);
  CHECK(engine.fsdp.memory().total() ==
        decltype(engine.fsdp)::memory_needed(mesh, engine.model, sl::wrap::ByKind{"Block"},
                                             StagedEngine::with_sums(options))
            .total());
  double total = 0;
  double loss = 0;
  double squares = 0;
  for (int batch = 0; batch < 7; ++batch) {
    total += toy_weight(batch);
    loss += static_cast<double>(toy_weight(batch)) * batch;
  }
  for (auto& [name, values] : expected) {
    for (Index place = 0; float& value : values) {
      double sum = 0;
      for (int batch = 0; batch < 7 && !name.ends_with("base"); ++batch) {
        sum += staged_gradient(value, batch, false, place);
        if (name == "embedding") sum += staged_gradient(value, batch, true, place);
      }
      squares += std::pow(sum / total, 2);
      value -= static_cast<float>(sum / total);
      ++place;
    }
  }

  sl::Sgd sgd{engine.fsdp, {.lr = 1}};
  {
    sl::Scope const scope = holds_back ? engine.fsdp.no_sync() : sl::Scope{nullptr};
    engine.passes(0, 2);
    // Looking at the gradients joins the stages early, which must count nothing twice.
    sl::measure(sgd, sl::Norm::l2, engine.stream);
    engine.passes(2, 7);
  }
  sl::measure(sgd, sl::Norm::l2, engine.stream);
  engine.fsdp.set_frozen({});  // the stages are then joined again, with no pass between
  sl::StepReport const report = sl::step(sgd, sl::Clip<sl::L2>{1e9}, engine.stream).read();
  CHECK(report.total_weight == total);
  CHECK(report.loss == doctest::Approx(loss / total));
  CHECK(report.grad_norm == doctest::Approx(std::sqrt(squares)).epsilon(tolerance));
  check_held(mesh.world(), engine.fsdp, expected, tolerance);
}

TEST_CASE("stages and experts on any mesh take the step of a plain loop") {
  for (auto const& [degrees, stages] : {std::pair{Degrees{1, 1, 1, 1}, 3},
                                        {{2, 1, 1, 1}, 2},
                                        {{3, 1, 1, 1}, 3},
                                        {{2, 2, 1, 1}, 4},
                                        {{2, 1, 1, 1}, 3},
                                        {{1, 2, 2, 1}, 2},
                                        {{1, 1, 4, 1}, 2},
                                        {{2, 1, 2, 2}, 4}}) {
    CAPTURE(stages);
    on_mesh(degrees, [count = stages](Mesh const& mesh, Mesh const& alone) {
      check_step(mesh, alone, count);
    });
  }
}

TEST_CASE("every strategy and saving works with stages and experts") {
  for (Degrees const& degrees : {Degrees{1, 2, 2, 1}, {2, 2, 1, 1}}) {
    on_mesh(degrees, [](Mesh const& mesh, Mesh const& alone) {
      for (sl::ShardingOptions const& options :
           {sl::ShardingOptions{.strategy = Strategy::no_shard, .check_access = true},
            {.strategy = Strategy::hybrid_shard, .shard_ranks = 2, .copying_gather = true},
            {.limit_all_gathers = 1, .ranks_per_host = 2, .host_copy = true}})
        check_step(mesh, alone, 4, options, /*holds_back=*/true);
      check_step(mesh, alone, 4, {.gradient_dtype = sl::DType::bfloat16}, false, 0.05F);
    });
  }
}

TEST_CASE("with grains, every mesh trains to the bits of one rank") {
  auto const train = [](StagedEngine& engine) {
    sl::AdamW adamw{engine.fsdp, {.lr = 0.01}};
    std::vector<double> log;
    for (int step = 0; step < 2; ++step) {
      engine.passes(0, 3);
      if (step == 1) sl::measure(adamw, sl::Norm::l2, engine.stream);
      engine.passes(3, 7);
      sl::StepReport const report = sl::step(adamw, sl::Clip<sl::L2>{1}, engine.stream).read();
      log.insert(log.end(), {report.loss, report.grad_norm});
    }
    return log;
  };
  for (Degrees const& degrees : {Degrees{2, 1, 1, 1},
                                 {1, 2, 2, 1},
                                 {1, 1, 1, 3},
                                 {1, 1, 1, 4},
                                 {2, 1, 2, 2},
                                 {1, 3, 2, 1}}) {
    on_mesh(degrees, [&](Mesh const& mesh, Mesh const& alone) {
      StagedEngine whole{alone, staged_model(2, 4)};
      std::vector<double> const log = train(whole);
      for (Strategy const strategy : {Strategy::full_shard, Strategy::no_shard}) {
        StagedEngine engine{mesh, staged_model(4, 4), {.strategy = strategy}};
        CHECK(train(engine) == log);
        check_held(mesh.world(), engine.fsdp, wholes_of(alone.world(), whole.fsdp));
      }
    });
  }
}

TEST_CASE("a rank holds its own stages and experts, whether they are kept or gathered by hand") {
  on_mesh({2, 1, 2, 1}, [](Mesh const& mesh, Mesh const& alone) {
    StagedEngine engine{mesh, staged_model(2), {.limit_all_gathers = 1, .copying_gather = true}};
    StagedEngine whole{alone, staged_model(2)};
    Wholes const expected = wholes_of(alone.world(), whole.fsdp);
    bool const is_first = mesh.coordinate("pipeline") == 0;
    std::string const name = is_first ? "h.1.experts.base" : "h.4.experts.base";
    sl::TensorId const id = engine.model.find(name).value_or(sl::TensorId{});
    sl::Unit const unit = engine.fsdp.unit_of(id);
    auto const check = [&](auto weights) {
      auto const first = expected.at(name).begin() + engine.fsdp.local(id).range(0).begin * 7;
      CHECK(download(mesh.world(), weights.expert(id, 0)) == std::vector(first, first + 7));
    };
    auto const memory = upload(mesh.world(), std::vector<float>(engine.fsdp.gathered_size(unit)));
    check(
        engine.fsdp.gather_into(unit, {memory.data(), std::size_t(memory.size())}, engine.stream));
    sl::Scope const kept = engine.fsdp.keep_gathered();
    engine.fsdp.forward(unit, engine.stream, check);

    using Error = sl::UsageError;
    check_throws<Error>([&] { engine.fsdp.prefetch(engine.fsdp.unit(is_first ? "h.4" : "h.1")); },
                        {"on other ranks"});
    check_throws<Error>([&] { return engine.fsdp.handle(unit).layout().size(); }, {"experts.up"});
    check_throws<Error>([&] { engine.fsdp.idle(sl::Pass::forward, engine.stream); }, {"no tokens"});
  });
}

TEST_CASE("a buffer is its stage's, and is averaged there") {
  on_mesh({2, 2, 1, 1}, [](Mesh const& mesh, Mesh const& /*alone*/) {
    sl::Model<> model = staged_model(2);
    sl::TensorId const mean = model.add_buffer("mean", {1}, sl::init::Zeros{}, {.averaged = true});
    model.place(mean, sl::At{"pipeline", 1});
    StagedEngine engine{mesh, model};
    sl::Sgd sgd{engine.fsdp, {.lr = 1}};
    engine.passes();
    if (engine.fsdp.has_stage(1)) {
      upload(mesh.world(), engine.fsdp.buffer<float>(mean).data(),
             {static_cast<float>(mesh.world().rank())});
    }
    sl::step(sgd, sl::NoClip{}, engine.stream);
    sl::Shard const& shard = engine.fsdp.shards().back();
    CHECK((shard.primary ? shard.part.size() : 0) == (mesh.world().rank() == 2 ? 1 : 0));
    if (engine.fsdp.has_stage(1))
      CHECK(download(mesh.world(), engine.fsdp.buffer<float>(mean)) == std::vector{2.5F});
  });
}

TEST_CASE("passes that would count a micro-batch or a gradient wrongly are refused") {
  on_mesh({1, 1, 1, 1}, [](Mesh const& mesh, Mesh const& /*alone*/) {
    using Error = sl::UsageError;
    StagedEngine engine{mesh, staged_model(2, 2)};
    auto& fsdp = engine.fsdp;
    Stream const stream = engine.stream;
    auto const loss = upload(mesh.world(), std::vector{1.0F});
    check_throws<Error>([&] { fsdp.begin_backward_pass({}, stream); }, {"several", "stage"});
    check_throws<Error>([&] { return fsdp.acquire_gradients({}, stream); }, {"several"});
    check_throws<Error>([&] { fsdp.begin_backward_pass(2, {}, stream); }, {"stage 2"});
    check_throws<Error>([&] { fsdp.begin_backward_pass(0, {1, loss.data()}, stream); }, {"loss"});
    check_throws<Error>([&] { sl::Scope const scope = fsdp.no_sync(); }, {"grains"});
    fsdp.begin_backward_pass(0, {.weight = 2}, stream);
    fsdp.backward(fsdp.root(), stream, [&](auto weights, auto gradients) {
      check_throws<Error>([&] { return gradients[sl::TensorId{1}]; }, {"'head.scalar'", "stage 1"});
      check_throws<Error>([&] { return weights[sl::TensorId{0}]; }, {"'embedding'", "`grain`"});
      check_throws<Error>([&] { return weights.grain({0}, 2); }, {"no grain 2"});
    });
    fsdp.backward(fsdp.unit("h.0"), stream, [&](auto /*weights*/, auto gradients) {
      check_throws<Error>([&] { return gradients.expert({5}, 0); }, {"gradient_sources"});
      check_throws<Error>([&] { return gradients.expert({5}, 3, 0, 0); }, {"no expert 3"});
    });
    fsdp.begin_backward_pass(1, {.weight = 3}, stream);
    check_throws<Error>([&] { fsdp.begin_access(stream); }, {"different weights"});
  });
}

TEST_CASE("every rank refuses stages that have had different micro-batches, or none") {
  on_mesh({2, 2, 1, 1}, [](Mesh const& mesh, Mesh const& /*alone*/) {
    StagedEngine engine{mesh, staged_model(2)};
    int const stage = mesh.coordinate("pipeline");
    for (bool const first_takes_part : {false, true}) {
      if (stage == 1 || first_takes_part)
        engine.fsdp.begin_backward_pass({1.0F + static_cast<float>(stage)}, engine.stream);
      check_throws<sl::UsageError>([&] { engine.fsdp.begin_access(engine.stream); },
                                   {"different weights", "nothing to train"});
    }
  });
}

TEST_CASE("an expert that only a rank with no data holds is trained") {
  on_mesh({1, 1, 2, 1}, [](Mesh const& mesh, Mesh const& /*alone*/) {
    sl::Model model;
    sl::TensorId const id = model.add("h.experts.w", {2, 1}, sl::init::Zeros{});
    model.place(id, sl::Split{"expert", 0});
    sl::FullySharded<ExactFp32, Place> fsdp{
        mesh, model, sl::wrap::ByName{{"h", "h.experts"}}, {.gives_sums = true}};
    std::set<std::string> names;
    for (sl::Shard const& shard : fsdp.flat_shards())
      CHECK(names.insert(shard.tensor->name).second);
    sl::Sgd sgd{fsdp, {.lr = 1}};
    Stream const stream = mesh.world().stream();
    bool const has_data = mesh.world().rank() == 0;
    fsdp.begin_backward_pass({.weight = has_data ? 1.0F : 0.0F}, stream);
    fsdp.backward(fsdp.unit_of(id), stream, [&](auto /*weights*/, auto gradients) {
      if (has_data) return fsdp.mark_unused(id, stream);
      upload(mesh.world(), gradients[id].data(), {5.0F});
    });
    sl::step(sgd, sl::NoClip{}, stream);
    check_held(mesh.world(), fsdp, {{"h.experts.w", {0, -5}}});
  });
}

TEST_CASE("set-up refuses stages, experts and grains that cannot work") {
  on_mesh({2, 1, 1, 2}, [](Mesh const& mesh, Mesh const& /*alone*/) {
    auto const refuses = [&](sl::Model<> const& model, sl::ShardingOptions const& options,
                             std::initializer_list<std::string_view> words) {
      check_throws<sl::UsageError>(
          [&] { sl::FullySharded<ExactFp32, Place>{mesh, model, sl::wrap::None{}, options}; },
          words);
    };
    sl::ShardingOptions const sums{.gives_sums = true};
    refuses(staged_model(2), {}, {"experts", "gives_sums"});
    refuses(staged_model(1), sums, {"2 ranks", "last stage is 0"});
    refuses(staged_model(2, 1), sums, {"only 1 grains"});
    refuses(staged_model(2, 2), {.strategy = Strategy::hybrid_shard, .gives_sums = true},
            {"grains"});
    refuses(staged_model(2, 2), {.gives_sums = true, .data_axes = {"data"}}, {"data_axes"});
    sl::Model<> model = staged_model(3, 2);
    model.place("embedding", sl::At{"pipeline", 1});
    refuses(model, sums, {"'embedding'", "3 stages"});
    model = staged_model(2, 2);
    sl::TensorId const extra = model.add("extra", {3}, sl::init::Ones{});
    refuses(model, sums, {"'extra'", "no stage"});
    check_throws<sl::UsageError>([&] { model.place(extra, sl::PartialGradient{"tensor"}); },
                                 {"grains"});
    check_throws<sl::UsageError>([&] { model.place(extra, sl::At{"other", 0}); }, {"one axis"});
    check_throws<sl::UsageError>([&] { model.cut_into_grains("tensor", 5); }, {"qkv", "at most 4"});
  });
}

}  // namespace stages_test
