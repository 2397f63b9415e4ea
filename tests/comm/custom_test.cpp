#include <shardlib/comm/launch.hpp>

#include "support/harness.hpp"
#include "support/mailroom.hpp"

TEST_CASE("a caller's transport that times out names the call, and ends its subgroups too") {
  test::Mailroom mailroom;
  sl::launch(2, [&](sl::Group<>& threads) {
    auto const world = mailroom.group(threads.rank(), 2, {.timeout = std::chrono::seconds{2}});
    auto const part = world.split(world.rank()).value_or(world);
    if (world.rank() == 1) return;
    std::vector<float> values(5);
    test::check_throws<sl::TimeoutError>(
        [&] { world.broadcast(values, 1); },
        {"broadcast(5 x float32, root 1)", "nothing came from rank 1"});
    test::check_throws<sl::TimeoutError>([&] { part.barrier(); }, {"broadcast(5"});
  });
}

TEST_CASE("a caller's transport compares calls when asked") {
  test::Mailroom mailroom;
  sl::launch(3, [&](sl::Group<>& threads) {
    auto const world = mailroom.group(threads.rank(), 3, {.check_calls = true});
    std::vector<float> values(world.rank() == 2 ? 5 : 4);
    test::check_throws<sl::MismatchError>(
        [&] { world.all_reduce(values, values); },
        {"rank 0 called all_reduce(4", "rank 2 called all_reduce(5"});
  });
}

TEST_CASE("a custom group refuses bad arguments") {
  auto const exchange = [](auto... /*all*/) {};
  test::check_throws<sl::UsageError>([&] { sl::custom_group(2, 2, exchange); }, {"0 to 1"});
  test::check_throws<sl::UsageError>([&] { sl::custom_group(0, 0, exchange); }, {"0 ranks"});
  test::check_throws<sl::UsageError>([&] { sl::custom_group(0, 1, nullptr); }, {"no exchange"});
}
