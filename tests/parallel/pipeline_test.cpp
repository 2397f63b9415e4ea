#include "parallel/pipeline_relay.hpp"

TEST_CASE("a pipeline gives what one micro-batch after another does, under any schedule") {
  test::on_each_rank_count([](test::Group& world) {
    int const places = world.size();
    std::vector schedules{sl::gpipe({places, places, 3}), sl::one_f_one_b({places, places, 7}),
                          sl::interleaved_one_f_one_b({places, 2 * places, places + 3})};
    std::mt19937 random{static_cast<unsigned>(places)};
    for (int i = 0; i < 6; ++i) {
      sl::PipelineShape const shape{places, places + i, 1 + i};
      schedules.emplace_back(shape, test::random_actions(shape, random));
    }
    for (sl::PipelineSchedule const& schedule : schedules) {
      test::Relay relay = test::relay_on(world, schedule);
      CHECK(relay.pipeline.bytes() ==
            sl::pipeline_bytes(schedule, world.rank(), test::Relay::capacity));
      sl::Index const full = schedule.shape().micro_batches;
      for (auto const& [count, has_backwards] :
           {std::pair{full, true}, {full / 2, true}, {full + 4, false}, {full / 3, false}}) {
        relay.run(count, has_backwards, world.stream());
        relay.check(count, has_backwards);
      }
    }
  });
}

TEST_CASE("a pipeline refuses on every rank what cannot work, and can then go on") {
  test::once_on_ranks(3, [](test::Group& world) {
    using test::check_throws;
    check_throws<sl::MismatchError>(
        [&] {
          test::relay_on(world, (world.rank() == 1 ? sl::gpipe : sl::one_f_one_b)({3, 3, 4}));
        },
        {"schedule", "micro-batch"});
    check_throws<sl::UsageError>([&] { test::relay_on(world, sl::gpipe({2, 2, 1})); },
                                 {"2 places", "3 ranks"});
    test::Relay relay{world, {world, sl::gpipe({3, 3, 2}), test::Relay::capacity - 1}};
    check_throws<sl::UsageError>([&] { relay.run(1, true, world.stream()); },
                                 {"the forward of stage 0 for micro-batch 0 sends 1200 bytes"});
    relay.pipeline = {world, sl::gpipe({3, 3, 2}), test::Relay::capacity};
    check_throws<sl::UsageError>([&] { relay.run(3, true, world.stream()); }, {"only 2"});
    relay.run(2, true, world.stream());
    relay.check(2, true);
  });
}
