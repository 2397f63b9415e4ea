#include <shardlib/checkpoint/background.hpp>
#include <shardlib/checkpoint/load.hpp>
#include <shardlib/embedding/dense_tables.hpp>
#include <shardlib/optim/ema.hpp>

#include <numeric>
#include <random>

#include "support/bags.hpp"

namespace {

using test::Index;

constexpr bool homes_are_files = test::Place::memory != sl::Memory::device;
constexpr sl::TableHome far_home = homes_are_files ? sl::TableHome::file : sl::TableHome::host;
/// Stands for no cache, with the tables in memory.
constexpr Index uncached = -1;

sl::EmbeddingPlan plan_with_homes(sl::Tables const& tables, sl::TableSharding sharding, int ranks,
                                  Index cache_rows) {
  sl::EmbeddingPlan plan = test::plan_with(tables, sharding, ranks);
  for (sl::TablePlan& table : plan.tables) {
    if (cache_rows == uncached || table.table == "near") continue;
    table.home = far_home;
    table.cache_rows = cache_rows;
  }
  return plan;
}

/// The folder is the working one, because that for temporary files may be in memory.
sl::TableOptions with_folder() { return {.seed = 3, .folder = "."}; }

/// Tables whose rows move in units of 64, 16, 4 and 2 bytes, beside one that stays in memory.
struct HomedRun {
  HomedRun(test::Group const& group, sl::TableSharding sharding, Index cache_rows)
      : world{group},
        tables{group, declared, plan_with_homes(declared, sharding, group.size(), cache_rows),
               with_folder()} {}

  /// Small ids are the common ones. The last rank idles now and then.
  [[nodiscard]] test::Bags batch(int number) const {
    test::Bags bags;
    if (world.rank() > 0 && world.rank() == world.size() - 1 && number % 4 == 3) return bags;
    std::minstd_rand random(1 + number * 16 + world.rank());
    for (sl::Table const& table : declared.all()) {
      for (std::string const& feature : table.features) {
        bags.keys.push_back(feature);
        for (int sample = 0; sample < 2; ++sample) {
          for (Index k = bags.lengths.emplace_back(random() % 4); k > 0; --k)
            bags.ids.push_back(Index(random() % (1 + random() % table.rows)));
        }
      }
    }
    return bags;
  }

  /// The ids of each batch are sent before the last one's backward. Its gradient is its output.
  void train(sl::Range batches, std::function<void(int)> const& after_backward) {
    lookups[batches.begin % 2].send_ids(batch(int(batches.begin)));
    for (auto number = int(batches.begin); number < batches.end; ++number) {
      sl::Lookup<test::Place>& lookup = lookups[number % 2];
      lookup.look_up();
      lookups[1 - number % 2].send_ids(batch(number + 1));
      auto const output = lookup.return_rows(stream).pooled();
      auto const gradient = lookup.gradients(stream).pooled();
      test::Place::copy(gradient.data(), output.data(), output.size() * sizeof(float), stream);
      if (number == overflowing) test::Place::copy(gradient.data(), &infinity, 4, stream);
      lookup.backward(stream);
      after_backward(number);
    }
  }

  template <class Source>
  void note(Source& source) {
    source.begin_access(stream);
    for (sl::Shard const& shard : source.shards()) {
      std::vector const bytes = test::download(world, static_cast<char const*>(shard.data),
                                               shard.part.size() * Index(size_of(shard.dtype)));
      bits.append(bytes.begin(), bytes.end());
    }
  }

  /// Accumulates two batches in a step, skips one step, and changes optimizers on the way.
  std::string bits_of_training() {
    overflowing = 2;
    lookups[0].forward(batch(99), stream);
    {
      sl::SparseOptimizer adam{tables, sl::rows::Adam{}, {.lr = 0.05, .weight_decay = 0.1}};
      train({0, 8}, [&](int number) {
        if (number % 2 == 0) return;
        CHECK(sl::step(adam, sl::Clip<sl::L2>{0.5}, stream).read().skipped == (number == 3));
      });
      note(adam);
    }
    {
      sl::SparseOptimizer sgd{tables, sl::rows::Sgd{}, {.lr = 0.1}};
      train({8, 10}, [&](int /*number*/) { sl::step(sgd, sl::NoClip{}, stream); });
    }
    sl::SparseOptimizer adagrad{tables, sl::rows::RowwiseAdagrad{}, {.in_backward = true}};
    train({10, 14}, [](int /*number*/) {});
    note(tables);
    note(adagrad);
    return bits;
  }

  sl::Tables declared{{"wide", 97, 48, sl::DType::float32, sl::Pooling::sum, {"a", "b"}},
                      {"brain", 61, 24, sl::DType::bfloat16, sl::Pooling::mean},
                      {"near", 13, 3},
                      {"half", 43, 5, sl::DType::float16}};
  test::Group world;
  test::Stream stream = world.stream();
  test::ShardedTables tables;
  std::array<sl::Lookup<test::Place>, 2> lookups{sl::Lookup{tables}, sl::Lookup{tables}};
  int overflowing = -1;
  float infinity = std::numeric_limits<float>::infinity();
  std::string bits;
};

/// One table of one column, whose row i holds i.
struct NumberedHome {
  NumberedHome(test::Group const& group, Index cache_rows)
      : world{group},
        tables{group, declared,
               plan_with_homes(declared, sl::TableSharding::table_wise, group.size(), cache_rows),
               with_folder()} {
    write_numbers(0);
  }

  void write_numbers(float first) {
    std::vector<float> numbers(tables.shards()[0].part.size());
    std::iota(numbers.begin(), numbers.end(), first);
    tables.begin_access(world.stream());
    test::upload(world, static_cast<float*>(tables.shards()[0].data), numbers);
    tables.end_write(world.stream());
  }

  std::vector<float> look_up(std::vector<Index> const& ids) {
    test::Bags const bags{{"t"}, std::vector<Index>(ids.size(), 1), ids};
    return test::download(world, lookup.forward(bags, world.stream())["t"]);
  }

  sl::Tables declared{{"t", 100, 1}};
  test::Group world;
  test::ShardedTables tables;
  sl::Lookup<test::Place> lookup{tables};
};

}  // namespace

TEST_CASE("a table has the same bits behind any cache as in memory") {
  auto const compare = [](test::Group& world, sl::TableSharding sharding,
                          std::initializer_list<Index> sizes) {
    std::string const expected = HomedRun{world, sharding, uncached}.bits_of_training();
    for (Index const cache_rows : sizes) {
      CAPTURE(cache_rows);
      CHECK((HomedRun{world, sharding, cache_rows}.bits_of_training() == expected));
    }
  };
  test::on_ranks(1, [&](test::Group& world) {
    compare(world, sl::TableSharding::table_wise, {0, 1, 2, 17, 40, 1000});
  });
  test::once_on_ranks(3, [&](test::Group& world) {
    for (sl::TableSharding const sharding : test::all_shardings) compare(world, sharding, {1});
  });
}

TEST_CASE("checkpoints do not show a table's home, and a load replaces what is cached") {
  test::ScratchFolder const scratch;
  test::on_ranks(2, [&](test::Group& world) {
    auto const resumed = [&](Index saver_rows, Index loader_rows) {
      auto const train = [&](HomedRun& run, sl::Optimizer<test::Place>& adam, sl::Range batches) {
        run.train(batches, [&](int /*number*/) { sl::step(adam, sl::NoClip{}, run.stream); });
      };
      HomedRun first{world, sl::TableSharding::column_wise, saver_rows};
      sl::SparseOptimizer first_adam{first.tables, sl::rows::Adam{}};
      train(first, first_adam, {0, 3});
      sl::BackgroundSaver saver{world};
      saver.save(scratch.path() / "run", {first_adam, first.tables});
      train(first, first_adam, {3, 4});
      saver.wait();

      HomedRun second{world, sl::TableSharding::row_wise, loader_rows};
      sl::SparseOptimizer second_adam{second.tables, sl::rows::Adam{}};
      train(second, second_adam, {2, 4});
      sl::load(world, scratch.path() / "run", {second.tables, second_adam});
      train(second, second_adam, {3, 5});
      second.note(second.tables);
      second.note(second_adam);
      return second.bits;
    };
    std::string const expected = resumed(uncached, uncached);
    CHECK((resumed(20, uncached) == expected));
    CHECK((resumed(uncached, 20) == expected));
  });
}

TEST_CASE("a cache keeps the rows that are used often, grows to one call, and sees writes") {
  test::on_ranks(1, [](test::Group& world) {
    NumberedHome numbered{world, 4};
    for (Index rare = 10; rare < 30; ++rare) {
      CHECK(numbered.look_up({7, 8}) == std::vector<float>{7, 8});
      CHECK(numbered.look_up({rare}) == std::vector{float(rare)});
    }
    sl::CacheReport const report = numbered.tables.cache_report("t");
    CHECK(std::array{report.ids, report.misses, report.rows} == std::array<Index, 3>{60, 22, 4});
    CHECK(report.hit_rate() == doctest::Approx(38.0 / 60));

    CHECK(numbered.look_up({1, 2, 3, 7, 5, 99}) == std::vector<float>{1, 2, 3, 7, 5, 99});
    CHECK(numbered.tables.cache_report("t").rows == 6);
    numbered.write_numbers(100);
    CHECK(numbered.look_up({7, 99}) == std::vector<float>{107, 199});
  });
}

TEST_CASE("what cannot work with a home is refused on every rank") {
  test::once_on_ranks(2, [](test::Group& world) {
    using test::check_throws;
    NumberedHome numbered{world, 4};
    test::ShardedTables& tables = numbered.tables;
    check_throws<sl::UsageError>([&] { sl::DenseTables{tables}; }, {"'t'", "sparse optimizer"});
    check_throws<sl::UsageError>([&] { sl::Ema{tables}; }, {"whole copy"});
    check_throws<sl::UsageError>([&] { std::ignore = tables.cache_report("u"); }, {"'u'"});

    sl::SparseOptimizer sgd{tables, sl::rows::Sgd{}, {.lr = 1}};
    numbered.look_up({5});
    test::upload(world, numbered.lookup.gradients(world.stream())["t"], {2});
    numbered.lookup.backward(world.stream());
    sl::step(sgd, sl::NoClip{}, world.stream());
    check_throws<sl::UsageError>([&] { tables.end_write(world.stream()); }, {"begin_access"});
    CHECK(numbered.look_up({5}) == std::vector<float>{3});

    auto const make = [&](Index rows, Index width, sl::TableHome home, char const* folder) {
      sl::TablePlan const table{.table = "t", .ranks = {1}, .home = home};
      test::ShardedTables{world, {{"t", rows, width}}, {2, {table}}, {.folder = folder}};
    };
    auto const other_home = homes_are_files ? sl::TableHome::host : sl::TableHome::file;
    check_throws<sl::UsageError>([&] { make(9, 1, other_home, "."); }, {to_string(far_home)});
    if (!homes_are_files) return;
    check_throws<sl::UsageError>([&] { make(9, 1, far_home, ""); }, {"TableOptions::folder"});
    check_throws<sl::FileError>([&] { make(9, 1, far_home, "/dev/shm"); }, {"in memory"});
    check_throws<sl::FileError>([&] { make(1 << 26, 1 << 24, far_home, "."); },
                                {"'t'", "free. Free some space"});
  });
}
