#include <random>

#include "support/bags.hpp"

// The planner, on ranks that then follow its plans.

namespace {

using test::Index;

constexpr sl::TableHome home_behind =
    test::Place::memory == sl::Memory::device ? sl::TableHome::host : sl::TableHome::file;

/// Takes a step, and checks the plan's bytes against those that this rank then holds.
void check_planned_memory(test::Group const& world, sl::Table const& table,
                          sl::RowCodec codec = {}) {
  constexpr Index batch = 256;
  auto const length = static_cast<Index>(table.constraints.ids_per_bag[0]);
  std::mt19937 random{static_cast<unsigned>(world.rank())};
  test::Bags bags{{"t"}, std::vector<Index>(batch, length)};
  while (std::ssize(bags.ids) < batch * length)
    bags.ids.push_back(static_cast<Index>(random() % table.rows));
  auto tables = sl::maybe_shard(
      world, {table}, {.planner = {.micro_batch = batch, .forward = codec, .backward = codec}});
  sl::SparseOptimizer optimizer{tables};
  sl::Lookup lookup{tables};
  lookup.forward(bags, world.stream());
  lookup.gradients(world.stream());
  lookup.backward(world.stream());
  sl::step(optimizer, sl::NoClip{}, world.stream());
  auto const held =
      tables.weight_bytes() + tables.gradient_bytes() + optimizer.state_bytes() + lookup.bytes();
  CAPTURE(to_string(tables.plan()));
  CHECK(static_cast<double>(tables.plan().loads[world.rank()].bytes()) /
            static_cast<double>(held) ==
        doctest::Approx(1).epsilon(0.05).scale(0));
}

}  // namespace

TEST_CASE("the planner's memory is within 5% of what is allocated") {
  test::once_on_ranks(2, [](test::Group& world) {
    // The table is small, so that most of the memory is that of its lookups.
    sl::Table table{.name = "t", .rows = 4000, .width = 32, .constraints = {.min_partition = 16}};
    for (sl::TableSharding const sharding : test::all_shardings) {
      table.constraints.shardings = {sharding};
      table.constraints.ids_per_bag = {10};
      check_planned_memory(world, table);
      table.constraints.ids_per_bag = {1};
      check_planned_memory(world, table, {sl::Wire::mx4});
    }
  });
}

TEST_CASE("a table that does not fit gets a home, and one rank takes any plan") {
  test::once_on_ranks(2, [](test::Group& world) {
    sl::Tables const declared{{"large", 40'000, 16}, {"small", 100, 16}};
    // The folder for temporary files may be in memory.
    sl::MaybeShardOptions options{.planner = {.micro_batch = 4, .memory_bytes = 1'000'000},
                                  .tables = {.folder = "."}};
    sl::EmbeddingPlan const plan = sl::maybe_shard(world, declared, options).plan();
    CHECK((plan.tables[0].home == home_behind && plan.tables[1].home == sl::TableHome::memory));
    options.planner.disk_bytes = options.planner.host_memory_bytes = 1'000'000;
    test::check_throws<sl::OutOfMemoryError>([&] { sl::maybe_shard(world, declared, options); },
                                             {"for their homes"});
    options.plan = plan;
    test::check_throws<sl::OutOfMemoryError>([&] { sl::maybe_shard(world, declared, options); },
                                             {"the plan does not fit", "short by"});

    test::Group const alone = world.split(world.rank()).value_or(world);
    sl::TablePlan const kept =
        sl::maybe_shard(alone, declared, {.plan = plan, .tables = options.tables}).plan().tables[0];
    CHECK((kept.home == home_behind && kept.cache_rows == plan.tables[0].cache_rows));
    sl::EmbeddingPlan const cluster = sl::plan_tables(declared, {.ranks = 64});
    test::check_throws<sl::UsageError>([&] { sl::maybe_shard(world, declared, {cluster}); },
                                       {"for 64 ranks"});
    CHECK(sl::maybe_shard(alone, declared, {cluster}).shards()[0].part.size() == 640'000);
    options = {cluster, {.micro_batch = 4, .memory_bytes = 1'000'000}, options.tables};
    CHECK(sl::maybe_shard(alone, declared, options).plan().tables[0].home == home_behind);
  });
}

TEST_CASE("CPU ranks plan no file beyond the free disk") {
  if (home_behind != sl::TableHome::file) return;
  test::once_on_ranks(2, [](test::Group& world) {
    sl::Tables const vast{{.name = "vast", .rows = 1 << 24, .width = 1 << 24}};
    sl::PlannerOptions const options{
        .micro_batch = 1, .memory_bytes = 1ULL << 40, .disk_bytes = 1ULL << 60};
    CHECK(sl::plan_tables(world, vast, options).tables[0].home == sl::TableHome::file);
    test::check_throws<sl::OutOfMemoryError>(
        [&] { sl::plan_tables(world, vast, options, "not/made/yet"); }, {"of disk"});
  });
}
