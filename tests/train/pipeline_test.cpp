#include <shardlib/train/validation.hpp>

#include <limits>

#include "train/staged_chain.hpp"

namespace train_pipeline_test {

using namespace test;

/// What every rank must see alike.
struct Diary final : sl::TrainerCallback {
  void batch_begin(sl::Training& /*training*/) override { ++open_batches; }
  void batch_end(sl::Training& training) override {
    --open_batches;
    batch_losses[training.batch().step * 10 + training.batch().number] = training.batch_loss();
  }
  void step_end(sl::Training& training) override {
    sl::StepReport const& report = training.report();
    figures.insert(figures.end(), {report.loss, report.grad_norm, report.total_weight,
                                   training.validation_loss().value_or(0)});
  }

  int open_batches = 0;
  std::map<Index, float> batch_losses;
  std::vector<double> figures;
};

/// Four steps, of which the third is short.
Diary diary_of(Chain& chain) {
  Diary diary;
  sl::Validation validation{11, chain.passes().forward, 2};
  chain.trainer.add(diary);
  chain.trainer.add(validation);
  chain.trainer.train(2, 1, 4);
  CHECK(diary.open_batches == 0);
  return diary;
}

void check_close(std::vector<double> const& figures, std::vector<double> const& expected) {
  CHECK(figures.size() == expected.size());
  for (std::size_t i = 0; i < std::min(figures.size(), expected.size()); ++i)
    CHECK(figures[i] == doctest::Approx(expected[i]).epsilon(1e-5));
}

TEST_CASE("a trainer on uneven stages with a tied table has the bits of one rank") {
  struct Case {
    int ranks;
    int places;
    int stages;
    sl::PipelineSchedule (*schedule)(sl::PipelineShape const&);
  };
  for (Case const each :
       {Case{2, 2, 2, sl::gpipe}, Case{3, 3, 3, sl::one_f_one_b},
        Case{4, 2, 4, sl::interleaved_one_f_one_b}, Case{4, 4, 7, sl::interleaved_one_f_one_b}}) {
    CAPTURE(each.stages);
    (each.stages == 4 ? on_ranks : once_on_ranks)(each.ranks, [&](Group& world) {
      Group const alone = alone_in(world).world();
      Chain whole{alone, 1, 1};
      Chain serial{alone, 1, each.stages};
      Chain chain{world, each.places, each.stages, {.pipeline_schedule = each.schedule}};
      Diary const expected = diary_of(serial);
      Diary const diary = diary_of(chain);
      CHECK(diary.figures == expected.figures);
      CHECK(std::ranges::includes(expected.batch_losses, diary.batch_losses));
      CHECK(diary.batch_losses.size() >= expected.batch_losses.size() / 3);
      check_held(world, chain.fsdp, wholes_of(alone, serial.fsdp));
      check_close(diary.figures, diary_of(whole).figures);
      CHECK(diary.figures[15] < diary.figures[7]);
    });
  }
}

TEST_CASE("a pipeline trains under no_sync and a loss scale, and passes 64 MiB each way at once") {
  once_on_ranks(2, [](Group& world) {
    Chain whole{alone_in(world).world(), 1, 1};
    Chain chain{world, 2, 2, {.no_sync = true}, std::size_t{64} << 20};
    sl::LossScaler<Place> scaler{world};
    chain.trainer.optimizer().use(scaler);
    check_close(chain.trainer.train(1, 1, 1), whole.trainer.train(1, 1, 1));
    check_close({chain.trainer.report().grad_norm}, {whole.trainer.report().grad_norm});
  });
}

TEST_CASE("a NaN on one stage makes every stage skip, and one rank can stop them all") {
  once_on_ranks(3, [](Group& world) {
    Chain untouched{alone_in(world).world(), 1, 1};
    Chain chain{world, 3, 3};
    chain.tamper = [&](sl::Batch const& batch, sl::Pass pass) {
      if (pass != sl::Pass::backward || batch.work.stage != 0 || batch.number != 1) return;
      upload(world, batch.work.output_gradient.as<float>().data(),
             std::vector{std::numeric_limits<float>::quiet_NaN()});
      chain.trainer.request_stop();
    };
    CHECK(chain.trainer.train(1).size() == 1);
    CHECK(chain.trainer.report().skipped);
    check_held(world, chain.fsdp, wholes_of(untouched.world, untouched.fsdp));
  });
}

}  // namespace train_pipeline_test
