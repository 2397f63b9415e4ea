#include <shardlib/comm/launch.hpp>
#include <shardlib/tensor/reshard.hpp>
#include <shardlib/tensor/transfer.hpp>

#include "support/layouts.hpp"
#include "support/mailroom.hpp"

namespace test {
namespace {

/// Rank 0 hands ones to a tensor of zeros on rank 1, and its transport fails after so many more
/// exchanges. Returns whether the hand-over was completed.
bool check_hand_over_that_breaks(int exchanges) {
  Mailroom mailroom;
  bool is_complete = false;
  sl::launch(2, [&](Group& threads) {
    int left = -1;
    auto const breaking = [&](auto sends, auto receives, auto timeout) {
      if (left-- == 0) throw std::runtime_error{"the cable is cut"};
      mailroom.exchange(threads.rank(), sends, receives, timeout);
    };
    Group const world = sl::custom_group(threads.rank(), 2, breaking, {std::chrono::seconds{10}});
    Group const own = threads.split(threads.rank()).value_or(threads);
    auto tensor = sl::full<float>(own, sl::ChunkSpec{}, {100}, world.rank() == 0 ? 1 : 0);
    auto const on = [&](int rank) {
      return world.rank() == rank ? sl::Holdings{tensor} : sl::Holdings{};
    };
    sl::Transfer transfer{world, on(0), on(1), {512}};
    left = exchanges;
    try {
      transfer.run();
      if (world.rank() == 1) is_complete = true;
    } catch (sl::Error const& error) {
      check_message(error.what(), {"the cable is cut"});
    }
    if (world.rank() == 0) return;
    if (exchanges == 0 || is_complete) {
      CHECK(std::ranges::count(tensor.local_shards()[0].view, is_complete ? 1.0F : 0.0F) == 100);
      return;
    }
    check_throws<sl::UsageError>([&] { static_cast<void>(tensor.local_shards()); }, {"'tensor'"});
    auto const twos = sl::full<float>(own, sl::ChunkSpec{}, {100}, 2);
    sl::Transfer{own, twos, tensor}.run();
    CHECK(std::ranges::count(tensor.local_shards()[0].view, 2.0F) == 100);
  });
  return is_complete;
}

TEST_CASE("a hand-over that breaks leaves a server its old weights, or none to use") {
  int exchanges = 0;
  while (!check_hand_over_that_breaks(exchanges)) ++exchanges;
  CHECK(exchanges > 3);
}

TEST_CASE("a user's message that is on its way does not disturb a move") {
  on_ranks(2, [](Group& world) {
    std::vector<int> letter{world.rank() == 0 ? 7 : 0};
    if (world.rank() == 0) world.send(letter, 1);
    auto const rows = sl::create<Index>(world, sl::ChunkSpec{}, {300, 200}, Position{});
    check_holds_positions(sl::reshard(rows, sl::ChunkSpec{1}));
    if (world.rank() == 1) world.receive(letter, 0);
    CHECK(letter[0] == 7);
  });
}

TEST_CASE("a transfer that is larger than the caches is right too") {
  once_on_ranks(2, [](Group& world) {
    auto const from = sl::create<std::int32_t>(world, sl::ChunkSpec{}, {4101, 4103}, Position{});
    auto to = sl::zeros<std::int32_t>(world, sl::ChunkSpec{1}, from.shape());
    sl::Transfer transfer{world, from, to};
    CHECK(transfer.cost().sent_bytes > 16 << 20);
    transfer.run();
    auto const& [view, box] = to.local_shards()[0];
    Index wrong = 0;
    std::int32_t const* value = view.data();
    for (Index row = 0, width = box.sizes[1], first = box.offsets[1]; row < 4101; ++row) {
      for (Index column = 0; column < width; ++column)
        wrong += *value++ != row * 4103 + first + column;
    }
    CHECK(wrong == 0);
  });
}

}  // namespace
}  // namespace test
