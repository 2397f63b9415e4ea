#include <shardlib/checkpoint/export.hpp>
#include <shardlib/checkpoint/save.hpp>
#include <shardlib/comm/launch.hpp>

#include <deque>

#include "checkpoint/fixtures.hpp"
#include "support/layouts.hpp"
#include "support/mailroom.hpp"

namespace test {
namespace {

/// What one rank asks of its transport. With three ranks or more, only a collective has several
/// messages in one direction.
struct Traffic {
  int collectives = 0;
  int messages = 0;
  std::size_t bytes_received = 0;
};

/// Each rank's traffic while `write` runs on a state of bytes in these shapes, cut by rows.
std::vector<Traffic> traffic_of(int ranks, std::vector<sl::Shape> const& shapes,
                                std::function<void(Group&, sl::State const&)> const& write) {
  Mailroom mailroom;
  std::vector<Traffic> all(static_cast<std::size_t>(ranks));
  sl::launch(ranks, [&](Group& threads) {
    Traffic traffic;
    auto const exchange = [&](std::span<sl::Message const> sends,
                              std::span<sl::Message const> receives, auto timeout) {
      ++(std::max(sends.size(), receives.size()) > 1 ? traffic.collectives : traffic.messages);
      for (sl::Message const& message : receives) traffic.bytes_received += message.bytes;
      mailroom.exchange(threads.rank(), sends, receives, timeout);
    };
    Group world = sl::custom_group(threads.rank(), ranks, exchange, {.check_calls = false});
    std::deque<sl::ShardedTensor<std::uint8_t, sl::ChunkSpec>> tensors;
    sl::State state;
    for (sl::Shape const& shape : shapes) {
      // The last rank holds nothing.
      sl::ChunkSpec spec;
      for (int rank = 0; rank + 1 < ranks; ++rank) spec.placements.emplace_back(rank);
      tensors.push_back(
          sl::ones<std::uint8_t>(world, spec, shape, {.name = std::to_string(tensors.size())}));
      state.add(tensors.back());
    }
    traffic = {};
    write(world, state);
    all[static_cast<std::size_t>(threads.rank())] = traffic;
  });
  return all;
}

TEST_CASE_FIXTURE(ScratchFolder, "a full-view save takes no more calls on more ranks or tensors") {
  auto const save = [&](Group& world, sl::State const& state) {
    if (world.rank() == 0) fs::remove_all(path() / "step");  // deleting an old one takes calls too
    sl::save(world, path() / "step", sl::FullView{state}, {.staging_bytes = 512 << 10});
  };
  int const usual = traffic_of(3, {{8}}, save)[0].collectives;
  for (int const ranks : {3, 5, 8}) {
    CAPTURE(ranks);
    // That is 16 windows, and a window travels in 4 messages, or one more where its sender changes.
    Traffic const large = traffic_of(ranks, {{1024, 4096}}, save)[0];
    CHECK(large.collectives == usual);
    CHECK(large.messages <= 16 * 4 + 2 * ranks);
  }
  Traffic const two = traffic_of(3, {{8}, {8}}, save)[0];
  Traffic const many = traffic_of(3, std::vector(200, sl::Shape{8}), save)[0];
  CHECK(many.collectives == two.collectives);
  CHECK(many.messages == two.messages);
}

TEST_CASE_FIXTURE(ScratchFolder, "an idle rank meets the writer after every 64 windows") {
  auto const calls_of_idle_rank = [&](Index windows) {
    auto const write = [&](Group& world, sl::State const& state) {
      sl::export_weights(world, path() / std::to_string(windows), state, {.staging_bytes = 64});
    };
    return traffic_of(3, {{windows, 32}}, write)[2].collectives;
  };
  int const least = calls_of_idle_rank(2);
  int const meeting = calls_of_idle_rank(65) - least;
  CHECK(calls_of_idle_rank(64) == least);
  CHECK(meeting > 0);
  CHECK(calls_of_idle_rank(640) == least + 9 * meeting);
}

TEST_CASE_FIXTURE(ScratchFolder, "the writers of an export are spread over the ranks") {
  constexpr std::size_t file_bytes = 700'000;
  auto const write = [&](Group& world, sl::State const& state) {
    sl::export_weights(world, path(), state, {.max_file_bytes = file_bytes});
  };
  std::vector<int> writers;
  for (Traffic const& traffic : traffic_of(8, std::vector(4, sl::Shape{700, 1000}), write))
    writers.push_back(static_cast<int>(traffic.bytes_received / (file_bytes * 6 / 7)));
  CHECK(writers == std::vector{1, 0, 1, 0, 1, 0, 1, 0});
}

}  // namespace
}  // namespace test
