// Tables that train beside a model.

#include <shardlib/embedding/dense_tables.hpp>
#include <shardlib/embedding/maybe_shard.hpp>
#include <shardlib/optim/clip.hpp>
#include <shardlib/optim/sparse_optimizer.hpp>

#include "checkpoint/fixtures.hpp"
#include "train/lone.hpp"

namespace test {
namespace {

/// A table of ones, and a lookup of its row 1.
struct OneTable {
  explicit OneTable(Group const& world, sl::TableOptions const& options = {})
      : tables{sl::maybe_shard(
            world, {{.name = "t", .rows = 3, .width = 1, .init = sl::init::Normal{1, 0}}},
            {.tables = options})},
        lookup{tables} {}

  float read() { return lookup.forward({keys, one, one}).pooled().data()[0]; }

  void give(float gradient) {
    read();
    lookup.gradients().pooled().data()[0] = gradient;
    lookup.backward();
  }

  std::vector<std::string> keys{"t"};
  std::vector<Index> one{1};
  sl::ShardedTables<> tables;
  sl::Lookup<> lookup;
};

TEST_CASE_FIXTURE(ScratchFolder, "a trainer saves what its optimizers train, unasked") {
  once_on_ranks(2, [&](Group& world) {
    for (bool const resumes : {false, true}) {
      Lone model{world};
      OneTable table{world};
      sl::SparseOptimizer sgd{table.tables, sl::rows::Sgd{}, {.lr = 0.25}};
      sl::Sampler sampler{2};
      auto const backward = [&](sl::Batch const& /*batch*/) {
        model.backward();
        table.give(1);
      };
      sl::Trainer trainer{
          model.fsdp, {&model.adamw, &sgd}, sampler, {model.passes().forward, backward}};
      if (resumes) trainer.load(path() / "run");
      trainer.train();
      trainer.save(path() / "run");
      CHECK(table.read() == 0.75);
    }
  });
}

TEST_CASE_FIXTURE(ScratchFolder, "so does an optimizer that is only kept") {
  once_on_ranks(2, [&](Group& world) {
    for (bool const resumes : {false, true}) {
      Lone model{world};
      OneTable table{world};
      sl::SparseOptimizer sgd{table.tables, sl::rows::Sgd{}, {.lr = 0.25, .in_backward = true}};
      sl::Sampler sampler{2};
      auto const backward = [&](sl::Batch const& /*batch*/) {
        model.backward();
        table.give(1);
      };
      sl::Trainer trainer{model.fsdp, model.adamw, sampler, {model.passes().forward, backward}};
      trainer.keep(sgd);
      if (resumes) trainer.load(path() / "run");
      trainer.train();
      trainer.save(path() / "run");
      CHECK(table.read() == 0.75);
    }
  });
}

TEST_CASE("tables keep a clip, take sums, and are weighed like the model beside them") {
  once_on_ranks(2, [](Group& world) {
    OneTable clipped{world};
    sl::DenseTables dense{clipped.tables};
    sl::Sgd descent{dense, {.lr = 0.25}};
    clipped.give(4);
    sl::Clipper{dense, sl::Clip<>{1}}();
    sl::step(descent, sl::NoClip{});
    CHECK(clipped.read() == about(0.75));

    Lone model{world};
    OneTable unweighed{world};
    sl::SparseOptimizer sparse{unweighed.tables, sl::rows::Sgd{}};
    model.backward();
    for (int lookup = 0; lookup < 2; ++lookup) unweighed.give(1);
    check_throws<sl::UsageError>(
        [&] { static_cast<void>(sl::step(std::tie(model.adamw, sparse), sl::NoClip{}).read()); },
        {"begin_backward_pass"});
    CHECK((model.weight() == 1 && unweighed.read() == 1));

    Ones const summing{world, {.gives_sums = true}};
    check_throws<sl::UsageError>([&] { unweighed.give(1); }, {"TableOptions::gives_sums"});
    OneTable summed{world, {.gives_sums = true}};
    sl::SparseOptimizer sgd{summed.tables, sl::rows::Sgd{}, {.lr = 0.25}};
    summed.tables.begin_backward_pass({8}, {});
    summed.give(8);
    sl::step(sgd, sl::NoClip{});
    CHECK(summed.read() == 0.75);
  });
}

TEST_CASE("tables that step apart are still weighed and scaled like the model") {
  once_on_ranks(2, [](Group& world) {
    Lone model{world};
    OneTable table{world};
    sl::SparseOptimizer sgd{table.tables, sl::rows::Sgd{}, {.lr = 0.25}};
    auto const run = [&](float weight, float gradient) {
      model.fsdp.begin_backward_pass({weight}, {});
      model.backward();
      table.give(gradient);
      sl::step(model.adamw, sl::NoClip{});
      sl::step(sgd, sl::NoClip{});
    };
    check_throws<sl::UsageError>([&] { run(world.rank() == 0 ? 1 : 3, 1); }, {"unequal weights"});
    sl::discard(sgd);
    run(3, 1);
    CHECK(table.read() == 0.75);

    sl::LossScaler scaler{world};
    model.adamw.use(scaler);
    check_throws<sl::UsageError>([&] { run(1, *scaler.scale()); }, {"use(scaler)"});
    OneTable hasty{world};
    sl::SparseOptimizer const at_once{hasty.tables, sl::rows::Sgd{}, {.in_backward = true}};
    check_throws<sl::UsageError>([&] { hasty.give(*scaler.scale()); }, {"in_backward"});
    CHECK((table.read() == 0.75 && hasty.read() == 1));
  });
}

TEST_CASE("tables whose backward comes before the model's are weighed like it too") {
  once_on_ranks(2, [](Group& world) {
    Lone model{world};
    OneTable table{world};
    sl::SparseOptimizer sgd{table.tables, sl::rows::Sgd{}, {.lr = 0.25}};
    auto const run = [&](std::vector<float> const& weights, bool tells_tables = false) {
      for (float const weight : weights) {
        if (tells_tables) table.tables.begin_backward_pass({weight}, {});
        table.give(1);
        model.fsdp.begin_backward_pass({weight}, {});
        model.backward();
      }
      sl::step(model.adamw, sl::NoClip{});
      sl::step(sgd, sl::NoClip{});
    };
    std::vector const by_rank{world.rank() == 0 ? 1.0F : 3.0F};
    for (auto const& unequal : {by_rank, std::vector{2.0F, 2.0F, 1.0F}}) {
      check_throws<sl::UsageError>([&] { run(unequal); }, {"unequal weights"});
      sl::discard(sgd);
    }
    run({3, 3});
    run(by_rank, true);
    table.give(1);  // the model sits this step out, so its last weights do not count
    sl::step(sgd, sl::NoClip{});
    CHECK(table.read() == 0.25);
  });
}

TEST_CASE("an outside optimizer of tables that omits its calls is refused at the next pass") {
  once_on_ranks(2, [](Group& world) {
    OneTable table{world};
    sl::DenseTables dense{table.tables};
    table.give(1);
    dense.begin_access({});
    table.give(1);  // reading spends nothing
    dense.begin_access({});
    for (sl::Shard const& shard : dense.shards())
      std::fill_n(static_cast<float*>(shard.data), shard.part.size(), 0.5F);
    check_throws<sl::UsageError>([&] { table.give(1); }, {"`clear_gradients`"});
  });
}

}  // namespace
}  // namespace test
