#include <shardlib/comm/launch.hpp>

#include <csignal>

#include "train/staged_chain.hpp"

namespace train_pipeline_faults_test {

using namespace test;
using sl::Pass;

TEST_CASE_FIXTURE(ScratchFolder,
                  "a run moves between pipelines, with fewer micro-batches than stages") {
  std::vector<double> losses;
  Wholes expected;
  once_on_ranks(1, [&](Group& alone) {
    Chain chain{alone, 1, 3};
    losses = chain.trainer.train(2, 1, 4);
    expected = wholes_of(alone, chain.fsdp);
  });
  once_on_ranks(6, [&](Group& world) {
    Chain chain{world, 2, 3, {.pipeline_schedule = sl::gpipe}};
    chain.trainer.train(2, 1, 2);
    chain.trainer.save(path() / "run");
  });
  once_on_ranks(8, [&](Group& world) {
    Chain chain{world, 4, 5};
    chain.trainer.load(path() / "run");
    CHECK(chain.trainer.train(2, 1, 4) == std::vector{losses[2], losses[3]});
    check_held(world, chain.fsdp, expected);
  });
}

TEST_CASE("every rank names the rank of a pipeline that throws or is killed") {
  for (bool const is_killed : {false, true}) {
    SharedArray<int> const named{6};
    auto const body = [&](Group& world) {
      Chain chain{world, 3, 3};
      chain.tamper = [&](sl::Batch const& batch, Pass pass) {
        if (world.rank() != 3 || pass != Pass::backward || batch.step != 1) return;
        if (is_killed) std::raise(SIGKILL);
        throw std::runtime_error{"no luck"};
      };
      try {
        chain.trainer.train();
      } catch (std::exception const& error) {
        // The rank that threw goes on, so only the pipeline can have told the others.
        std::string const text = error.what();
        named[world.rank()] = text.find("rank 3") != std::string::npos &&
                              (is_killed || text.find("no luck") != std::string::npos);
        if (world.rank() != 3) throw;
      }
    };
    check_throws<sl::Error>([&] { sl::launch(6, {.ranks_as = sl::RanksAs::processes}, body); },
                            {"rank 3"});
    CHECK(std::ranges::equal(named, std::array{1, 1, 1, 0, 1, 1}));
  }
}

/// Its backwards run from the last micro-batch to the first.
sl::PipelineSchedule last_in_first_out(sl::PipelineShape const& shape) {
  sl::PipelineActions lists = sl::gpipe(shape).actions();
  for (auto& list : lists) {
    for (auto& [pass, stage, micro_batch] : list)
      if (pass == Pass::backward) micro_batch = shape.micro_batches - 1 - micro_batch;
  }
  return {shape, lists};
}

TEST_CASE("a trainer takes a user's schedule, and refuses passes and schedules that do not fit") {
  once_on_ranks(4, [](Group& world) {
    Chain chain{world, 2, 2, {.no_sync = true, .pipeline_schedule = last_in_first_out}};
    CHECK(chain.trainer.train().back() ==
          doctest::Approx(Chain{alone_in(world).world(), 1, 1}.trainer.train().back()));
    auto const make = [&](sl::Passes const& passes, sl::TrainerOptions const& options) {
      return [=, &chain] { sl::Trainer<>{chain.fsdp, chain.sampler, passes, options}; };
    };
    sl::Passes const passes = chain.passes();
    check_throws<sl::UsageError>(make({passes.forward, passes.backward}, {}),
                                 {"2 stages", "by_stage"});
    check_throws<sl::UsageError>(
        make(passes, {.pipeline_schedule = [](auto const&) { return sl::gpipe({2, 2, 9}); }}),
        {"2 stages and 1 micro-batches"});
    // The ranks of each line agree, but the lines do not.
    check_throws<sl::MismatchError>(
        make(passes, {.accumulation = 3,
                      .pipeline_schedule = world.rank() % 2 == 0 ? sl::gpipe : sl::one_f_one_b}),
        {"schedule"});
  });
  once_on_ranks(1, [](Group& alone) {
    Chain chain{alone, 1, 2};
    auto const of_whole = [&](sl::Batch const&) { return sl::MicroBatch{1, chain.loss.data()}; };
    check_throws<sl::UsageError>([&] { chain.trainer.evaluate(1, of_whole); },
                                 {"stage 0 gave a loss"});
    chain.tamper = [&](sl::Batch const&, Pass) { chain.trainer.evaluate(1, of_whole); };
    check_throws<sl::UsageError>([&] { chain.trainer.train(); }, {"from inside an action"});
    chain.tamper = [](sl::Batch const&, Pass) {};
    CHECK(chain.trainer.train() == Chain{alone, 1, 2}.trainer.train());
    check_throws<sl::UsageError>(
        [&] { Chain(alone, 1, 2, {.pipeline_schedule = last_in_first_out}); },
        {"grains", "rising order"});
  });
}

TEST_CASE("an evaluation's messages are not sized as the training samples of the same numbers") {
  once_on_ranks(2, [](Group& world) {
    Chain chain{world, 2, 2};
    sl::Passes passes = chain.passes();
    // Training sample 0 has one token, and held-out sample 0 has three.
    std::size_t const held_out = 3 * ChainLink::width * sizeof(float);
    auto const message_under = [&] {
      std::size_t bytes = 0;
      sl::Trainer<>{chain.fsdp, chain.sampler, passes}.evaluate(1, [&](sl::Batch const& batch) {
        bytes = batch.work.input.bytes + batch.work.output.bytes;
        return sl::MicroBatch{};
      });
      return bytes;
    };
    CHECK(message_under() == Chain::room * sizeof(float));
    passes.by_stage->evaluation_bytes = [&](sl::Batch const&, int) { return held_out; };
    CHECK(message_under() == held_out);
  });
}

TEST_CASE("ranks with no data or no weight still serve their experts, staged or not") {
  for (int const stages : {1, 2}) {
    once_on_ranks(2 * stages, [&](Group& world) {
      Mesh const mesh{world, {{"pipeline", stages}, {"expert", 2}}};
      sl::Model model;
      for (int stage = 0; stage < stages; ++stage) {
        sl::TensorId const id =
            model.add("experts" + std::to_string(stage), {2, 1}, sl::init::Ones{});
        model.place(id, sl::Split{"expert", 0});
        if (stages > 1) model.place(id, sl::At{"pipeline", stage});
      }
      sl::FullySharded fsdp{mesh, model, sl::wrap::None{}, {.gives_sums = true}};
      // An expert's gradient is the number of samples that both ranks have. Sample 1 has no weight.
      auto const weight_of = [](sl::Batch const& batch) {
        return batch.samples.empty() || batch.samples[0] == 1 ? 0.0F : 1.0F;
      };
      auto const count = [&](sl::Batch const& batch) {
        std::array sum{weight_of(batch)};
        mesh.along("expert").all_reduce(sum, sum);
        return sum[0];
      };
      float const loss = 3;
      auto const forward = [&](sl::Batch const& batch) -> sl::MicroBatch {
        count(batch);
        return {weight_of(batch), batch.work.stage + 1 == stages ? &loss : nullptr};
      };
      auto const backward = [&](sl::Batch const& batch) {
        fsdp.backward({}, {}, [&](auto /*weights*/, auto gradients) {
          gradients[{static_cast<std::size_t>(batch.work.stage)}][0] = count(batch);
        });
      };
      sl::Sampler sampler{3, {.shuffle = false}};
      sl::Trainer trainer{
          fsdp, sampler, {forward, backward, {}, sl::ByStage{}}, {.accumulation = 2}};
      CHECK(trainer.train() == std::vector{3.0});
      CHECK(trainer.report().total_weight == 2);
      CHECK(trainer.report().grad_norm == doctest::Approx(std::sqrt(2 * stages)));
      CHECK(trainer.evaluate(3, forward) == 3);
    });
  }
}

}  // namespace train_pipeline_faults_test
