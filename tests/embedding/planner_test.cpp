#include <shardlib/embedding/plan_file.hpp>
#include <shardlib/embedding/planner.hpp>
#include <shardlib/embedding/table_layout.hpp>
#include <shardlib/optim/row_rules.hpp>

#include <cmath>
#include <fstream>
#include <random>
#include <vector>

#include "support/checks.hpp"

namespace {

using Sharding = sl::TableSharding;

/// TorchRec has one model for both kinds of device, and its figures here are for a CPU's memory.
constexpr sl::PlannerOptions slow_gpu{.on_gpu = true, .bandwidths = {.device_memory = 51}};

}  // namespace

TEST_CASE("a CPU's plan keeps tables whole where that balances, since cutting rows costs a sort") {
  sl::Tables tables;
  for (char const* const name : {"a", "b"})
    tables.add(
        {.name = name, .rows = 1'000'000, .width = 64, .constraints = {.ids_per_bag = {20}}});
  CHECK(sl::plan_tables(tables, {.ranks = 2}).tables.at(0).sharding == Sharding::table_wise);
  CHECK(sl::plan_tables(tables, {.ranks = 8}).tables.at(0).sharding == Sharding::row_wise);
}

TEST_CASE("a GPU's costs are TorchRec's, and bytes are ours") {
  sl::Tables const tables{{"t", 1000, 64}};
  auto const load = [&](Sharding sharding, std::vector<int> ranks) {
    return sl::estimate_loads(tables, {2, {{"t", sharding, std::move(ranks)}}}, slow_gpu).front();
  };
  auto const near = [](double value) { return doctest::Approx(value).epsilon(1e-6); };
  CHECK(load(Sharding::table_wise, {0}).cost_ms == near(0.034361));
  CHECK(load(Sharding::row_wise, {}).cost_ms == near(0.034332));
  CHECK(load(Sharding::data_parallel, {}).cost_ms == near(0.124913));
  CHECK(load(Sharding::table_wise, {0}).table_bytes == 260'000);
  CHECK(sl::plan_tables(tables, {.ranks = 2, .on_gpu = true}).tables.at(0).sharding ==
        Sharding::row_wise);
  CHECK(sl::plan_tables({}, {.ranks = 2}).tables.empty());
  CHECK(sl::detail::column_block_width(512, 128) == 128);
  CHECK(sl::detail::column_block_width(320, 128) == 160);
  CHECK(sl::detail::column_block_width(130, 32) == 130);
}

TEST_CASE("costs follow the hosts, the width, the ids, the wire and the device") {
  constexpr double batch = 512;
  auto const check = [](sl::Table const& table, sl::EmbeddingPlan const& plan,
                        sl::PlannerOptions const& options, double gibibyte_seconds) {
    CHECK(sl::estimate_loads({table}, plan, options).front().cost_ms /
              (1e3 * gibibyte_seconds / 0x1p30) ==
          doctest::Approx(1));
  };
  // Six ranks on three hosts. Each term is bytes over a bandwidth.
  sl::Table table{"t", 1000, 128};
  sl::PlannerOptions hosts = slow_gpu;
  hosts.ranks_per_host = 2;
  double const output = 6 * batch * 512;
  auto const passes = [](double ids, double out) { return 3 * (ids * (8 + 512) + out); };
  sl::EmbeddingPlan whole{6, {{"t", Sharding::table_wise, {0}}}};
  check(table, whole, hosts, passes(6 * batch, output) / 51 + 2 * output / 12.5);
  check(table, whole, {.on_gpu = true}, passes(6 * batch, output) / 897 + 2 * output / 600);
  check(table, {6, {{"t", Sharding::table_row_wise, {0, 1}}}}, hosts,
        (passes(3 * batch, output) + 2.455 * output) / 51 + 2 * output / 600 + output / 12.5);
  check(table, {6, {{"t", Sharding::data_parallel}}}, hosts,
        (passes(batch, batch * 512) + 9.22 * 512'000) / 25.5 + 2 * 1.5 * 512'000 / (2 * 12.5));
  // CPUs copy through their memory, and sort the ids of a table that is cut in rows.
  check(table, {6, {{"t", Sharding::row_wise}}}, {},
        (passes(batch, output) + 2.455 * output + 8 * output + 128 * batch) / 51);
  // A block of 16 columns is read as one of 32, and slowly.
  check(table, {6, {{"t", Sharding::column_wise, {0, 1, 1, 1, 1, 1, 1, 1}}}}, slow_gpu,
        1.75 * 3 * (6 * batch * (8 + 128) + output / 8) / 51 + 2 * output / 8 / 600);
  check(table, {6, {{"t", Sharding::grid, {0, 1, 2, 3}, 2}}}, hosts,
        (3 * (3 * batch * (8 + 256) + output / 2) + 2.455 * output / 2) / 51 + output / 600 +
            output / 2 / 12.5);
  table.constraints.batch_sizes = {128};
  check(table, whole, hosts, (passes(6 * batch, output) / 51 + 2 * output / 12.5) / 4);
  table.constraints = {.ids_per_bag = {10}, .is_weighted = true};
  whole.forward = {sl::Wire::fp16};
  check(table, whole, slow_gpu,
        4.1 * (60 * batch * (16 + 512) + output / 2) / 51 + 1.5 * output / 600);
}

TEST_CASE("the largest table goes first, and each block where the cost is least") {
  auto const ranks_of = [](Sharding sharding, sl::PlannerOptions const& options) {
    sl::Tables tables;
    for (sl::Index const rows : {100, 300'000, 200'000}) {
      tables.add({.name = std::to_string(rows),
                  .rows = rows,
                  .width = 64,
                  .constraints = {.shardings = {sharding}, .min_partition = 32}});
    }
    std::vector<std::vector<int>> found;
    for (sl::TablePlan const& each : sl::plan_tables(tables, options).tables)
      found.push_back(each.ranks);
    return found;
  };
  using Ranks = std::vector<std::vector<int>>;
  sl::PlannerOptions const hosts{.ranks = 4, .ranks_per_host = 2};
  CHECK(ranks_of(Sharding::table_wise, hosts) == Ranks{{1}, {0}, {2}});  // hosts fill evenly
  CHECK(ranks_of(Sharding::column_wise, hosts) == Ranks{{0, 2}, {0, 2}, {1, 3}});
  CHECK(ranks_of(Sharding::table_row_wise, hosts) == Ranks{{0, 1}, {0, 1}, {2, 3}});
  CHECK(ranks_of(Sharding::table_column_wise, hosts) == Ranks{{0, 1}, {0, 1}, {2, 3}});
  CHECK(ranks_of(Sharding::grid, hosts) == Ranks(3, {0, 1, 2, 3}));
  CHECK(ranks_of(Sharding::table_wise, {.ranks = 2}) == Ranks{{0}, {0}, {1}});
  // Rank 0 has no room for the last.
  CHECK(ranks_of(Sharding::table_wise,
                 {.ranks = 2, .micro_batch = 1, .memory_bytes = 78'020'000, .reservation = 0}) ==
        Ranks{{1}, {0}, {1}});
}

TEST_CASE("a grid's blocks go down each block of columns, as TorchRec's do, and none is empty") {
  auto const layout =
      sl::detail::layout_of({"t", 5, 7}, {"t", Sharding::grid, {0, 1, 2, 3, 4, 5, 6, 7}, 2}, 8);
  CHECK(layout.ranks == std::vector{0, 1, 2, 4, 5, 6});
  CHECK(layout.boxes({}, 1, 8) == std::vector{sl::Box{{2, 0}, {2, 4}}});
  CHECK(layout.boxes({}, 6, 8) == std::vector{sl::Box{{4, 4}, {1, 3}}});
  CHECK(layout.ranks_across(4) == std::vector{1, 5});
}

TEST_CASE("with too many combinations to try, a plan still mixes shardings") {
  sl::TableConstraints const uncopied{.shardings = {Sharding::table_wise, Sharding::row_wise}};
  sl::Tables tables{{.name = "a", .rows = 100'000, .width = 128, .constraints = uncopied},
                    {.name = "b", .rows = 2'000'000, .width = 128, .constraints = uncopied}};
  for (int t = 0; t < 14; ++t) tables.add({std::to_string(t), 1, 64});
  sl::PlannerOptions options{.ranks = 8, .ranks_per_host = 1};
  auto const cost = [&](sl::Tables const& declared) {
    return std::ranges::max(sl::plan_tables(declared, options).loads, {}, &sl::RankLoad::cost_ms)
        .cost_ms;
  };
  for (Sharding const only : {Sharding::table_wise, Sharding::row_wise, Sharding::data_parallel}) {
    sl::Tables alike;
    for (sl::Table table : tables.all()) {
      table.constraints.shardings = {only};
      alike.add(table);
    }
    CHECK(cost(tables) < cost(alike));
  }
  CHECK(sl::plan_tables(tables, options).tables[1].sharding == Sharding::table_wise);
  options.memory_bytes = 500'000'000;
  CHECK(sl::plan_tables(tables, options).tables[1].sharding == Sharding::row_wise);
}

TEST_CASE("a rank has 85% of 128 GiB or of a GPU's 32, and optimizers add their state") {
  auto const plan = [](sl::StateSize state, bool on_gpu) {
    sl::Table const table{
        .name = "t", .rows = 1 << 28, .width = 16, .constraints = {.optimizer = state}};
    return sl::plan_tables({table}, {.on_gpu = on_gpu, .host_memory_bytes = 0})
               .loads.at(0)
               .table_bytes >>
           30;
  };
  CHECK(plan(sl::StateSize::of<sl::rows::Sgd>(), false) == 16);
  CHECK(plan(sl::StateSize::of<sl::rows::RowwiseAdagrad>(), false) == 17);
  CHECK(plan(sl::StateSize::of<sl::rows::Adagrad>(), false) == 32);
  CHECK(plan(sl::StateSize::of<sl::rows::Adam>(), false) == 48);
  test::check_throws<sl::OutOfMemoryError>([&] { plan({.per_element = 1}, true); },
                                           {"have 29206 MB"});
  test::check_throws<sl::OutOfMemoryError>([&] { plan({.per_element = 6}, false); },
                                           {"have 116823 MB"});
}

TEST_CASE("a plan that cannot fit gives the shortfall, or blames the constraint") {
  sl::Table table{"big", 1'000'000, 64};
  table.constraints.optimizer = {.per_element = 2};
  auto const plan = [&](std::uint64_t megabytes, double reservation = 0, std::uint64_t dense = 0) {
    return sl::plan_tables({table}, {.ranks = 2,
                                     .memory_bytes = megabytes * 1'000'000,
                                     .reservation = reservation,
                                     .dense_bytes = dense});
  };
  using test::check_throws;
  check_throws<sl::OutOfMemoryError>([&] { plan(300); },
                                     {"'big'", "768 MB", "600 MB", "short by 168 MB"});
  CHECK(plan(400).loads.at(1).table_bytes == 384'000'000);
  check_throws<sl::OutOfMemoryError>([&] { plan(400, 0.15); }, {"short by 88 MB"});
  check_throws<sl::OutOfMemoryError>([&] { plan(400, 0, 20'000'000); }, {"short by 8 MB"});
  check_throws<sl::OutOfMemoryError>([&] { plan(400, 0, 500'000'000); }, {"dense model", "100 MB"});
  check_throws<sl::UsageError>([&] { plan(400, 1.5); }, {"reservation is 1.5"});
  table.constraints.shardings = {Sharding::table_wise};
  check_throws<sl::OutOfMemoryError>([&] { plan(400); }, {"'big'", "only table_wise", "400 MB"});
}

TEST_CASE("a host's table lies on that host's ranks, however the launcher dealt them") {
  sl::Tables const tables{{.name = "local",
                           .rows = 90,
                           .width = 4,
                           .constraints = {.shardings = {sl::TableSharding::table_row_wise}}},
                          {.name = "spread",
                           .rows = 7,
                           .width = 4,
                           .constraints = {.shardings = {sl::TableSharding::row_wise}}}};
  auto const plan_on = [&](std::vector<std::uint64_t> const& hosts) {
    return sl::detail::plan_on_hosts(tables, {.ranks = 6}, sl::MeshShape::by_host(hosts));
  };
  sl::EmbeddingPlan const in_blocks = plan_on({8, 8, 8, 5, 5, 5});
  sl::EmbeddingPlan const in_turn = plan_on({8, 5, 8, 5, 8, 5});
  CHECK(in_blocks.tables[0].ranks == std::vector{3, 4, 5});
  CHECK(in_turn.tables[0].ranks == std::vector{1, 3, 5});
  for (std::size_t place = 0; std::size_t const rank : {0U, 2U, 4U, 1U, 3U, 5U})
    CHECK(in_turn.loads[rank].bytes() == in_blocks.loads[place++].bytes());
  CHECK(plan_on({8, 8, 8, 8, 5, 5}).tables[0].ranks.size() == 1);
}

TEST_CASE("the shortfall counts all the blocks that meet on a rank") {
  sl::Tables const tables{{.name = "a",
                           .rows = 1'000'000,
                           .width = 64,
                           .constraints = {.shardings = {sl::TableSharding::row_wise}}},
                          {.name = "b",
                           .rows = 500'000,
                           .width = 64,
                           .constraints = {.shardings = {sl::TableSharding::data_parallel}}}};
  test::check_throws<sl::OutOfMemoryError>(
      [&] {
        sl::plan_tables(
            tables, {.ranks = 2, .micro_batch = 1, .memory_bytes = 230'000'000, .reservation = 0});
      },
      {"short by 30"});
}

TEST_CASE("any plan keeps its constraints, fits, and survives its file") {
  std::mt19937 random{8};
  test::ScratchFolder const folder;
  int made = 0;
  int homed = 0;
  for (int trial = 0; trial < 60; ++trial) {
    auto const draw = [&](unsigned most) { return 1 + static_cast<int>(random() % most); };
    sl::Tables tables;
    for (int t = draw(trial % 2 == 0 ? 3 : 40); t > 0; --t) {
      sl::Table table{"t\"" + std::to_string(t), draw(2) == 1 ? draw(5) : draw(200'000),
                      4 * draw(100)};
      if (draw(3) == 1)
        table.constraints.shardings = {static_cast<Sharding>(draw(7) - 1), Sharding::row_wise};
      if (draw(4) == 1) table.constraints.shardings = {static_cast<Sharding>(4 + draw(2))};
      tables.add(table);
    }
    int const local = draw(4);
    sl::PlannerOptions const options{.ranks = local * draw(4),
                                     .ranks_per_host = local,
                                     .memory_bytes = 400'000'000,
                                     .reservation = 0,
                                     .backward = {sl::Wire::fp16, 0.1F},
                                     .disk_bytes = trial % 3 * 500'000'000};
    try {
      sl::EmbeddingPlan const plan = sl::plan_tables(tables, options);
      ++made;
      for (sl::RankLoad const& load : plan.loads)
        CHECK((load.bytes() <= 400'000'000 && load.home_bytes <= options.disk_bytes));
      for (std::size_t t = 0; sl::TablePlan const& each : plan.tables) {
        Sharding const sharding = each.sharding;
        std::vector<int> const& ranks = each.ranks;
        auto const& allowed = tables.all()[t++].constraints.shardings;
        CHECK((allowed.empty() || std::ranges::count(allowed, sharding) > 0));
        homed += each.home == sl::TableHome::file;
        if (sharding < Sharding::table_row_wise) continue;
        std::size_t const down = ranks.size() / static_cast<std::size_t>(each.column_blocks);
        for (std::size_t block = 0; block < ranks.size(); ++block)
          CHECK(ranks[block] / local == ranks[block - block % down] / local);
      }
      sl::save_plan(folder.path() / "plan", plan);
      CHECK(sl::load_plan(folder.path() / "plan") == plan);
    } catch (sl::OutOfMemoryError const& error) {
      test::check_message(error.what(), {" MB"});
    }
  }
  CHECK(made > 40);
  CHECK(homed > 10);
}

TEST_CASE("a plan that is written by hand is read, printed and checked") {
  test::ScratchFolder const folder;
  auto const read = [&](std::string const& text) {
    std::ofstream{folder.path() / "plan"} << text;
    return sl::load_plan(folder.path() / "plan");
  };
  sl::EmbeddingPlan plan = read(
      "\xef\xbb\xbf{\"ranks\": 4,\r\n\r\n\"forward\": \"int8\", \"tables\": [{\"name\": \"a\", "
      "\"sharding\": \"column_wise\", \"ranks\": [1, 2, 3, 1]}]}");
  sl::Tables const tables{{"a", 1000, 250}};
  plan.loads = sl::estimate_loads(tables, plan, {});
  test::check_message(to_string(plan), {"a      column_wise  1-3, 1\n", "travel in int8",
                                        "\n0     0 MB", "\n2     0.256 MB"});

  using test::check_throws;
  check_throws<sl::FileError>([&] { read(R"({"ranks": 1, "forward": "fp4"})"); },
                              {"'fp4'", "bf16, fp8"});
  check_throws<sl::FileError>(
      [&] { read(R"({"ranks": 1, "tables": [{"name": "a", "rank": 0}]})"); },
      {"'rank' of table 1"});
  check_throws<sl::FileError>([&] { read(R"({"ranks": 1, "tables": [{"name": "a"}]})"); },
                              {"\"sharding\""});
  check_throws<sl::FileError>([&] { read(R"({"version": 2})"); }, {"version 2"});
  auto const refused = [&](std::vector<sl::TablePlan> const& written, std::string_view phrase) {
    check_throws<sl::UsageError>([&] { sl::estimate_loads(tables, {2, written}, {}); }, {phrase});
  };
  refused({}, "lacks the table 'a'");
  refused({{"a", Sharding::table_wise, {2}}}, "ranks from 0 to 1");
  refused({{"a", Sharding::table_wise, {0, 1}}}, "just one");
  refused({{"a", Sharding::grid, {0, 1, 0}, 2}}, "column_blocks is 2");
  refused({{"a", Sharding::row_wise, {0, 1}, 2}}, "make it a grid");
  refused({{.table = "a", .ranks = {0}, .cache_rows = 5}}, "a cache of 5 rows");
  refused({{"a", Sharding::row_wise}, {"b", Sharding::row_wise}}, "'b', which is not declared");
}
