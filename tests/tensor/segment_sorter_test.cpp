#include <shardlib/tensor/segment_sorter.hpp>

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "support/harness.hpp"

TEST_CASE("segments are sorted stably, with their runs, however wide their keys are") {
  using sl::Index;
  test::on_ranks(1, [](test::Group& world) {
    sl::detail::SegmentSorter<test::Place> sorter;
    std::mt19937_64 random{7};
    for (int const most_bits : {1, 11, 23, 32, 33, 61, 64}) {
      CAPTURE(most_bits);
      std::vector<Index> const starts{0, 0, 701, 706, 706, 1000, 1333};
      auto const widest = static_cast<std::uint8_t>(most_bits);
      std::vector<std::uint8_t> const bits{widest, widest, widest, 1, 0, widest};
      // Keys repeat, and many differ only in their lowest bits.
      std::vector<std::uint64_t> keys(1400);
      for (std::size_t i = 0; i < keys.size(); ++i)
        keys[i] = i > 0 && i % 3 != 0 ? keys[random() % i] ^ (random() & 1)
                                      : random() >> (64 - most_bits);

      auto const placed_starts = test::upload(world, starts);
      auto const placed_bits = test::upload(world, bits);
      sl::detail::Ragged const segments{placed_starts.data(), std::ssize(bits), std::ssize(keys)};
      auto const work = sorter.prepare(world, segments, placed_bits.data(), world.stream());
      test::upload(world, work.keys, keys);
      sorter.sort(world, work, most_bits, world.stream());
      auto const sorted = test::download(world, work.keys, segments.size);
      auto const order = test::download(world, work.order, segments.size);
      auto const runs = test::download(world, work.runs, segments.size);

      std::vector<Index> expected(keys.size());
      std::iota(expected.begin(), expected.end(), 0);
      int wrong = 0;
      for (std::size_t segment = 0; segment < bits.size(); ++segment) {
        if (bits[segment] == 0) continue;
        std::sort(expected.begin() + starts[segment], expected.begin() + starts[segment + 1],
                  [&](Index a, Index b) { return std::pair{keys[a], a} < std::pair{keys[b], b}; });
        for (Index i = starts[segment], run = 0; i < starts[segment + 1]; ++i) {
          run += i > starts[segment] && keys[expected[i]] != keys[expected[i - 1]] ? 1 : 0;
          wrong += order[i] != expected[i] || runs[i] != run ? 1 : 0;
        }
      }
      for (std::size_t i = 0; i < keys.size(); ++i) wrong += sorted[i] != keys[expected[i]] ? 1 : 0;
      CHECK(wrong == 0);
    }
  });
}
