#include <shardlib/embedding/maybe_shard.hpp>
#include <shardlib/optim/sparse_optimizer.hpp>
#include <shardlib/train/sharding_config.hpp>
#include <shardlib/train/trainer.hpp>

#include "support/mesh_engine.hpp"

namespace train_mesh_test {

using namespace test;

/// A sample's loss is its number. Steps of 5 and an epoch of 13 leave some data ranks idle.
struct Job {
  Job(Mesh const& mesh, sl::ShardingOptions const& options = {})
      : engine{mesh, options, mesh_model(1)} {}

  sl::Passes passes() {
    auto const forward = [this](sl::Batch const& batch) -> sl::MicroBatch {
      engine.fsdp.idle(sl::Pass::forward, {});
      sample = static_cast<int>(batch.samples.front());
      loss = static_cast<float>(sample);
      return {toy_weight(sample), &loss};
    };
    return {forward, [this](sl::Batch const& /*batch*/) { engine.backward_units(sample); }};
  }

  MeshEngine<> engine;
  sl::Sampler sampler{13};
  sl::Trainer<> trainer{engine.fsdp,
                        sampler,
                        passes(),
                        {.global_batch = 5, .lr = 0.1, .total_steps = 5, .ema = sl::EmaOptions{}}};
  int sample = 0;
  float loss = 0;
};

TEST_CASE_FIXTURE(ScratchFolder, "a trainer on a mesh is one on one rank, and resumes on another") {
  Wholes expected;
  sl::StepReport last{};
  once_on_ranks(1, [&](Group& alone) {
    Job job{{alone, {}}};
    job.trainer.train(2, 1, 5);
    expected = wholes_of(alone, job.engine.fsdp);
    expected.merge(wholes_of(alone, *job.trainer.ema()));
    last = job.trainer.report();
  });
  once_on_ranks(6, [&](Group& world) {
    Job job{mesh_of(world, 3)};
    job.trainer.train(2, 1, 3);
    CHECK(job.trainer.evaluate(3, job.passes().forward) == (1 * 5 + 2 * 9) / 15.0);
    job.trainer.save(path() / "run");
  });
  once_on_ranks(6, [&](Group& world) {
    Job job{{world, {{"tensor", 2}, {"batch", 3}}},
            sl::ShardingConfig::parse({{"data_axes", "batch"}}).options};
    job.trainer.load(path() / "run");
    job.trainer.train(2, 1, 5);
    check_held(world, job.engine.fsdp, expected);
    check_held(world, *job.trainer.ema(), expected);
    CHECK(job.trainer.report().total_weight == last.total_weight);
    CHECK(job.trainer.report().loss == last.loss);
  });
}

TEST_CASE("tables beside a model on a mesh never count a micro-batch once for each tensor rank") {
  once_on_ranks(2, [](Group& world) {
    Job job{mesh_of(world, 2)};
    auto tables = sl::maybe_shard(world, {{.name = "t", .rows = 3, .width = 1}});
    sl::Lookup lookup{tables};
    sl::SparseOptimizer sgd{tables, sl::rows::Sgd{}};
    check_throws<sl::UsageError>(
        [&] { sl::Trainer<>{job.engine.fsdp, sgd, job.sampler, job.passes()}; },
        {"to 2 of its ranks"});
    auto const step = [&](float weight) {
      std::vector<std::string> const keys{"t"};
      std::vector<Index> const one{1};
      job.engine.passes(1);
      tables.begin_backward_pass({weight}, {});
      static_cast<void>(lookup.forward({keys, one, one}));
      lookup.gradients().pooled().data()[0] = 1;
      lookup.backward();
      return sl::step(std::tie(sgd, job.trainer.optimizer()), sl::NoClip{}).read();
    };
    check_throws<sl::UsageError>([&] { step(1); }, {"each micro-batch once"});
    CHECK(step(world.rank() == 0 ? 1 : 0).total_weight == 1);
  });
}

}  // namespace train_mesh_test
