#include <shardlib/embedding/planner.hpp>

#include <string>
#include <vector>

#include "support/checks.hpp"

namespace {

using Home = sl::TableHome;
using Homes = std::vector<Home>;

constexpr std::uint64_t one_megabyte = 1'000'000;

/// A table of so many megabytes, with a kilobyte in each row and no optimizer state.
sl::Table table_of_megabytes(sl::Index megabytes, sl::TableConstraints constraints = {}) {
  constraints.optimizer = {};
  return {.name = std::to_string(megabytes),
          .rows = 1000 * megabytes,
          .width = 250,
          .constraints = std::move(constraints)};
}

sl::PlannerOptions cpus_with(std::uint64_t memory, std::uint64_t disk, int ranks = 1) {
  return {.ranks = ranks,
          .micro_batch = 8,
          .memory_bytes = memory * one_megabyte,
          .reservation = 0,
          .disk_bytes = disk * one_megabyte};
}

Homes homes_under(sl::Tables const& tables, sl::PlannerOptions const& options) {
  Homes homes;
  for (sl::TablePlan const& each : sl::plan_tables(tables, options).tables)
    homes.push_back(each.home);
  return homes;
}

}  // namespace

TEST_CASE("tables leave memory only if they must, and as few as may") {
  using enum sl::TableHome;
  sl::Tables const tables{table_of_megabytes(30), table_of_megabytes(100), table_of_megabytes(60)};
  CHECK(homes_under(tables, cpus_with(191, 1000)) == Homes{memory, memory, memory});
  CHECK(homes_under(tables, cpus_with(189, 1000)) == Homes{memory, file, memory});
  CHECK(homes_under(tables, cpus_with(189, 70)) == Homes{memory, memory, file});
  CHECK(homes_under(tables, cpus_with(89, 1000)) == Homes{memory, file, file});
  CHECK(homes_under(tables, cpus_with(45, 81, 2)) == Homes{memory, file, file});
  CHECK(homes_under(tables, cpus_with(2, 190)) == Homes{file, file, file});
  CHECK(
      homes_under(tables, {.micro_batch = 8, .on_gpu = true, .memory_bytes = 150 * one_megabyte}) ==
      Homes{memory, host, memory});

  // Two of the three whole tables meet on a rank, and moving the large one would not mend that.
  sl::TableConstraints const whole{.shardings = {sl::TableSharding::table_wise}};
  CHECK(homes_under({table_of_megabytes(70), table_of_megabytes(62, whole),
                     table_of_megabytes(61, whole), table_of_megabytes(60, whole)},
                    cpus_with(100, 1000, 2)) == Homes{memory, file, memory, memory});
}

TEST_CASE("a cache has a tenth of the rows, or what fits, or what it is told, and is shown") {
  sl::EmbeddingPlan const roomy = sl::plan_tables({table_of_megabytes(100)}, cpus_with(50, 100));
  CHECK(roomy.tables[0].cache_rows == 10'000);
  CHECK(roomy.loads[0].home_bytes == 100 * one_megabyte);
  test::check_message(to_string(roomy), {"file, with 10000 rows", "homes\n", "100 MB\n"});

  sl::EmbeddingPlan const tight =
      sl::plan_tables({table_of_megabytes(100), table_of_megabytes(200)}, cpus_with(8, 500, 2));
  for (sl::RankLoad const& load : tight.loads) CHECK(load.bytes() <= 8 * one_megabyte);
  CHECK(std::max(tight.loads[0].bytes(), tight.loads[1].bytes()) > 7'990'000);

  sl::Table const told =
      table_of_megabytes(100, {.homes = {Home::host, Home::file}, .cache_rows = 77});
  sl::TablePlan const forced = sl::plan_tables({told}, cpus_with(1000, 100)).tables[0];
  CHECK((forced.home == Home::file && forced.cache_rows == 77));
}

TEST_CASE("if homes cannot help, the error says what would") {
  using test::check_throws;
  auto const plan = [](sl::TableConstraints const& constraints, sl::PlannerOptions const& options) {
    return [=] { sl::plan_tables({table_of_megabytes(100, constraints)}, options); };
  };
  sl::PlannerOptions no_folder = cpus_with(50, 0);
  no_folder.disk_bytes.reset();
  check_throws<sl::OutOfMemoryError>(plan({}, no_folder), {"short by 50 MB", "a folder"});
  check_throws<sl::OutOfMemoryError>(plan({}, cpus_with(50, 99)), {"only 99 MB of disk"});
  check_throws<sl::OutOfMemoryError>(plan({.homes = {Home::memory}}, cpus_with(50, 100)),
                                     {"short by 50 MB"});
  check_throws<sl::OutOfMemoryError>(plan({.cache_rows = 60'000}, cpus_with(50, 100)),
                                     {"Even with caches"});
  check_throws<sl::OutOfMemoryError>(plan({.homes = {Home::file}}, cpus_with(500, 90)),
                                     {"90 MB of disk", "short by 10 MB"});
  check_throws<sl::UsageError>(plan({.homes = {Home::file}}, no_folder), {"'100'", "a folder"});
  check_throws<sl::UsageError>(plan({.homes = {Home::file}}, {.on_gpu = true}),
                               {"allow memory or host"});
  check_throws<sl::OutOfMemoryError>(plan({}, {.on_gpu = true,
                                               .memory_bytes = 50 * one_megabyte,
                                               .host_memory_bytes = 200 * one_megabyte,
                                               .offloaded_bytes = 80 * one_megabyte}),
                                     {"only 90 MB of host memory"});
}
