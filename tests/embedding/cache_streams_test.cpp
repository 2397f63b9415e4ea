#include <vector>

#include "cuda_double/control.hpp"
#include "support/bags.hpp"

// On the double only.

namespace {

/// A cache that two batches of four ids do not fit in together.
struct SmallCache {
  SmallCache(test::Group const& world, sl::TableHome home)
      : tables{world,
               {{"t", 40, 64}},
               {1,
                {{.table = "t",
                  .ranks = {0},
                  .home = home,
                  .cache_rows = home == sl::TableHome::host ? 5 : 0}}}} {}

  static test::Bags from(sl::Index id) { return {{"t"}, {4}, {id, id + 1, id + 2, id + 3}}; }

  /// The next batch takes this one's slots before the update, which must fetch its rows again.
  void step(sl::Index first_id) {
    auto const output = lookup.forward(from(first_id), stream).pooled();
    sl::Cuda::copy(lookup.gradients(stream).pooled().data(), output.data(), 64 * sizeof(float),
                   stream);
    lookup.backward(stream);
    lookup.send_ids(from(20));
    sl::step(adagrad, sl::NoClip{}, stream);
  }

  sl::Cuda::Stream const stream;
  test::ShardedTables tables;
  sl::SparseOptimizer<sl::rows::RowwiseAdagrad, sl::Cuda> adagrad{tables};
  sl::Lookup<sl::Cuda> lookup{tables};
};

}  // namespace

TEST_CASE("a cache on a GPU makes the host neither wait, read nor allocate") {
  test::once_on_ranks(1, [](test::Group& world) {
    auto const cost_with = [&](sl::TableHome home) {
      SmallCache cache{world, home};
      cache.step(0);
      cache.step(4);
      auto const cost = cuda_double::cost_of([&] { cache.step(8); });
      return std::vector{cost.host_waits, cost.device_to_host_copies, cost.allocations};
    };
    CHECK(cost_with(sl::TableHome::host) == cost_with(sl::TableHome::memory));
  });
}

TEST_CASE("an update, and any access to its state, keep their order with the cache's moves") {
  test::once_on_ranks(1, [](test::Group& world) {
    auto const state_with = [&](sl::TableHome home, bool starves_side) {
      SmallCache cache{world, home};
      auto const& state = *std::ranges::find(cache.adagrad.shards(), 40,
                                             [](auto const& shard) { return shard.part.size(); });
      auto const copied = test::upload(world, std::vector<float>(80));
      cache.step(0);
      world.synchronize(world.stream());
      cuda_double::starve(starves_side ? world.side_stream().get() : cache.stream.get());
      for (float* const copy : {copied.data(), copied.data() + 40}) {
        cache.step(2);
        world.synchronize(cache.stream);
        cache.adagrad.begin_access(cache.stream);
        sl::Cuda::copy(copy, state.data, 40 * sizeof(float), cache.stream);
        sl::Cuda::copy(state.data, copy + 1, 8 * sizeof(float), cache.stream);
        cache.adagrad.end_write(cache.stream);
      }
      world.synchronize(cache.stream);
      return test::download(world, copied);
    };
    for (bool const starves_side : {true, false}) {
      CHECK(test::same_bits(state_with(sl::TableHome::host, starves_side),
                            state_with(sl::TableHome::memory, starves_side)));
    }
  });
}
