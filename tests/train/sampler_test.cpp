#include <shardlib/train/sampler.hpp>

#include <numeric>
#include <random>
#include <vector>

#include "support/checks.hpp"

namespace {

using Samples = std::vector<sl::Index>;

/// The next step's micro-batches, by number.
std::vector<Samples> next_step(sl::Sampler& sampler, sl::Index global_batch, int ranks) {
  std::vector<Samples> batches;
  for (sl::Index round = 0, rounds = sampler.begin_step(global_batch, ranks); round < rounds;
       ++round) {
    for (int rank = 0; rank < ranks; ++rank) {
      std::span const batch = sampler.batch(round, rank);
      if (batch.empty()) continue;
      CHECK(round * ranks + rank == std::ssize(batches));
      batches.emplace_back(batch.begin(), batch.end());
    }
  }
  return batches;
}

}  // namespace

TEST_CASE("a sampler never pads: a rank that is left out idles") {
  sl::Sampler sampler{5, {.shuffle = false}};
  std::array<Samples, 2> seen;
  while (sampler.epoch() == 0) {
    CHECK(sampler.begin_step(2, 2) == 1);
    for (int const rank : {0, 1})
      std::ranges::copy(sampler.batch(0, rank), std::back_inserter(seen[rank]));
  }
  CHECK(seen == std::array{Samples{0, 2, 4}, Samples{1, 3}});

  sl::Sampler dropping{5, {.micro_batch = 2, .shuffle = false, .remainder = sl::Remainder::drop}};
  sl::Sampler running{5, {.micro_batch = 3, .shuffle = false, .remainder = sl::Remainder::run_on}};
  for (sl::Sampler* const each : {&dropping, &running}) next_step(*each, 3, 2);
  CHECK(next_step(dropping, 3, 2) == std::vector<Samples>{{0, 1}, {2}});
  CHECK(next_step(running, 3, 2) == std::vector<Samples>{{3, 4, 0}});
  CHECK((dropping.steps_until(4, 3) == 2 && running.steps_until(4, 3) == 5 &&
         sampler.steps_until(4, 3) == 6));
  test::check_throws<sl::UsageError>([&] { dropping.begin_step(6, 2); }, {"6 samples", "1 to 5"});
}

TEST_CASE("an epoch is a permutation, whatever the ranks of each step") {
  std::mt19937 random{11};
  for (int trial = 0; trial < 100; ++trial) {
    auto const draw = [&](unsigned most) { return 1 + static_cast<int>(random() % most); };
    sl::Index const length = 20 + draw(100);
    sl::Index const global_batch = draw(30);
    sl::Sampler alone{length, {.micro_batch = draw(5), .seed = random()}};
    sl::Sampler changing = alone;
    std::array<Samples, 2> epochs;
    while (alone.epoch() < 2) {
      Samples& epoch = epochs.at(alone.epoch());
      auto const batches = next_step(alone, global_batch, 1);
      CHECK(batches == next_step(changing, global_batch, draw(8)));
      for (Samples const& batch : batches) epoch.insert(epoch.end(), batch.begin(), batch.end());
    }
    Samples all(length);
    std::iota(all.begin(), all.end(), 0);
    CHECK(epochs[0] != epochs[1]);
    for (Samples const& epoch : epochs) CHECK(std::ranges::is_permutation(epoch, all));
  }
}

TEST_CASE("the seed keys the shuffle, which is on by default") {
  auto const order = [](sl::Sampler sampler) { return next_step(sampler, 50, 1); };
  CHECK(order(sl::Sampler{50}) == order(sl::Sampler{50, {.shuffle = true, .seed = 0}}));
  CHECK(order(sl::Sampler{50}) != order(sl::Sampler{50, {.seed = 1}}));
}
