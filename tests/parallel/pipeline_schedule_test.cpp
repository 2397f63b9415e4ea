#include <shardlib/comm/launch.hpp>
#include <shardlib/comm/trace.hpp>

#include <fstream>

#include "parallel/pipeline_relay.hpp"

namespace pipeline_schedule_test {

using namespace test;
using sl::Pass;

/// As in "F0 F1 B0", by micro-batch.
std::string spelt(sl::PipelineSchedule const& schedule, int place) {
  std::string text;
  for (auto const& [pass, stage, micro_batch] : schedule.actions()[place])
    text += (pass == Pass::forward ? " F" : " B") + std::to_string(micro_batch);
  return text.substr(1);
}

/// With m >= p, each place idles for p - 1 forwards and backwards of one stage, even where sends
/// hold it up. With fewer, the first micro-batch sets the pace.
void check_idle_time(sl::PipelineSchedule const& schedule) {
  auto const [places, stages, count] = schedule.shape();
  Index const busy = count * (stages / places);
  Index const turns = count >= places ? busy + places - 1 : stages + count - 1;
  for (sl::PipelineCosts const& costs : {sl::PipelineCosts{}, {1, 1}, {2, 7}}) {
    double const turn = costs.forward + costs.backward;
    std::vector const idle(places, turn * static_cast<double>(turns - busy));
    CHECK(sl::simulate(schedule, costs).idle == idle);
    CHECK(sl::simulate_run(schedule, costs).idle == idle);
  }
  CHECK(schedule.has_rising_backwards());
}

TEST_CASE("the stock schedules idle as their formulas say, for any number of micro-batches") {
  for (int const places : {1, 2, 3, 4, 7}) {
    for (Index const count : {1, 2, 3, 4, 5, 8, 11}) {
      CAPTURE(places);
      CAPTURE(count);
      auto const plain = sl::one_f_one_b({places, places, count});
      check_idle_time(plain);
      for (int stage = 0; stage < places; ++stage)
        CHECK(plain.slots(stage) == std::min<Index>(places - stage, count));
      for (int const chunks : {1, 2, 3}) {
        check_idle_time(sl::gpipe({places, chunks * places, count}));
        auto const interleaved = sl::interleaved_one_f_one_b({places, chunks * places, count});
        check_idle_time(interleaved);
        for (int stage = 0; stage < chunks * places; ++stage)
          CHECK(interleaved.slots(stage) <= (count % places == 0 ? 2 : 3) * places);
        CHECK(sl::one_f_one_b({places, chunks * places + 1, count}).has_rising_backwards());
      }
    }
  }
  CHECK(spelt(sl::gpipe({2, 2, 3}), 1) == "F0 F1 F2 B0 B1 B2");
  CHECK(spelt(sl::one_f_one_b({2, 2, 3}), 0) == "F0 F1 B0 F2 B1 B2");
  CHECK(spelt(sl::interleaved_one_f_one_b({1, 2, 2}), 0) == "F0 F0 B0 B0 F1 F1 B1 B1");
  CHECK(sl::simulate_run(sl::interleaved_one_f_one_b({2, 4, 0})).duration == 0);
  // The slower stage works without a pause, and two messages lie on the way to it and back.
  CHECK(sl::simulate(sl::one_f_one_b({2, 2, 4}), {1, 2, 0.25, {1, 3}}).duration == 3 + 36 + 0.5);
  CHECK(sl::simulate_run(sl::gpipe({2, 2, 2}), {1, 2, 0.5}).duration == 9 + 4 * 0.5);
  check_throws<sl::UsageError>([] { return sl::simulate(sl::gpipe({}), {-1}); }, {"negative"});
  // Three inputs are alive and the next has come. Then a gradient comes while an output goes.
  CHECK(sl::pipeline_bytes(sl::one_f_one_b({4, 4, 100}), 1, 250) == (3 + 1 + 2) * 256);
}

TEST_CASE("the checker names what is wrong with a schedule") {
  auto const refuses = [](auto edit, std::string_view part) {
    sl::PipelineActions lists = sl::one_f_one_b({2, 2, 2}).actions();
    edit(lists);
    check_throws<sl::UsageError>([&] { sl::PipelineSchedule({2, 2, 2}, lists); }, {part});
  };
  using Lists = sl::PipelineActions;
  refuses([](Lists& lists) { lists.pop_back(); }, "has 1 lists");
  refuses([](Lists& lists) { lists[1].pop_back(); },
          "lacks the backward of stage 1 for micro-batch 1");
  refuses([](Lists& lists) { lists[0][1] = lists[0][0]; }, "stage 0 for micro-batch 0 twice");
  refuses([](Lists& lists) { lists[0][1].stage = 1; }, "at place 0. Move it to place 1");
  refuses([](Lists& lists) { lists[0][1].micro_batch = 2; }, "and 2 micro-batches");
  refuses(
      [](Lists& lists) {
        std::swap(lists[0][1], lists[0][2]);
        std::swap(lists[1][1], lists[1][2]);
      },
      "At place 0, the backward of stage 0 for micro-batch 0 waits for the backward of stage 1 for "
      "micro-batch 0. At place 1, the forward of stage 1 for micro-batch 1 waits for the forward");
  check_throws<sl::UsageError>([] { return sl::gpipe({3, 2, 1}); }, {"3 places, 2 stages"});
}

/// Each micro-batch goes up the stages and down again, so a count says what it may do next.
bool can_finish(sl::PipelineShape const& shape, sl::PipelineActions lists) {
  std::vector<int> done(shape.micro_batches);
  for (Index tries = 0; tries < 2 * shape.stages * shape.micro_batches; ++tries) {
    for (auto& list : lists) {
      if (list.empty()) continue;
      auto const [pass, stage, micro_batch] = list.front();
      if (done[micro_batch] != (pass == Pass::forward ? stage : 2 * shape.stages - 1 - stage))
        continue;
      ++done[micro_batch];
      list.erase(list.begin());
    }
  }
  return std::ranges::count(done, 2 * shape.stages) == shape.micro_batches;
}

TEST_CASE("the checker takes just the random schedules that can finish, and no send stalls them") {
  int refused = 0;
  for (unsigned seed = 0; seed < 600; ++seed) {
    CAPTURE(seed);
    std::mt19937 random{seed};
    int const places = 1 + static_cast<int>(random() % 5);
    sl::PipelineShape const shape{places, places + static_cast<int>(random() % 6), 1 + seed % 5};
    sl::PipelineActions lists = random_actions(shape, random);
    auto& list = lists[random() % places];
    std::size_t const at = random() % (list.size() - 1);
    std::swap(list[at], list[at + 1]);
    if (!can_finish(shape, lists)) {
      check_throws<sl::UsageError>([&] { sl::PipelineSchedule(shape, lists); }, {"deadlock"});
      ++refused;
      continue;
    }
    sl::PipelineSchedule const schedule{shape, lists};
    double const duration = sl::simulate_run(schedule).duration;
    CHECK(duration >= sl::simulate(schedule).duration);
    CHECK(duration <= static_cast<double>(3 * shape.stages * shape.micro_batches));
  }
  CHECK(std::clamp(refused, 100, 500) == refused);
}

TEST_CASE("ranks of a pipeline that differ in a run's count are told so at once") {
  check_throws<sl::MismatchError>(
      [] {
        sl::launch(2, [](Group& world) {
          relay_on(world, sl::gpipe({2, 2, 2})).run(1 + world.rank(), true, {});
        });
      },
      {"a run of 1 micro-batches", "a run of 2 micro-batches"});
}

TEST_CASE_FIXTURE(ScratchFolder, "a trace shows a pipeline's actions and waits") {
  once_on_ranks(2, [&](Group& world) {
    Relay relay = relay_on(world, sl::one_f_one_b({2, 2, 3}));
    sl::Trace trace{world, path() / "trace"};
    relay.run(3, true, {});
    trace.finish();
  });
  std::string text;
  std::getline(std::ifstream{path() / "trace"}, text, '\0');
  check_message(text, {"forward stage 0, micro-batch 2", "backward stage 1, micro-batch 0",
                       "wait for the gradient from stage 1, micro-batch 0",
                       "send the activation from stage 0, micro-batch 0"});
}

}  // namespace pipeline_schedule_test
