#include <shardlib/checkpoint/export.hpp>
#include <shardlib/checkpoint/load.hpp>
#include <shardlib/checkpoint/save.hpp>
#include <shardlib/embedding/dense_tables.hpp>

#include <fstream>
#include <sstream>

#include "support/bags.hpp"
#include "support/ones.hpp"

namespace {

using test::Bags;
using test::check_throws;
using test::Group;
using test::Index;
using Floats = std::vector<float>;

/// Tables whose row i holds i, looked up by a feature called "t".
struct Counting {
  Counting(Group const& group, sl::Tables const& declared,
           sl::TableSharding sharding = sl::TableSharding::row_wise)
      : world{group},
        tables{
            group, declared, test::plan_with(declared, sharding, group.size()), {.capacity = 8}} {
    tables.begin_access(world.stream());
    for (sl::Shard const& shard : tables.shards()) {
      Floats values;
      for (Index i = 0; i < shard.part.size(); ++i) {
        Index const row = shard.box.offsets[0] + i / shard.box.sizes[1];
        values.push_back(float(row));
      }
      test::upload(world, static_cast<float*>(shard.data), values);
    }
    tables.end_write(world.stream());
  }

  Floats look_up(Bags const& bags) {
    return test::download(world, lookup.forward(bags, world.stream())["t"]);
  }
  Floats row(Index id) { return look_up({{"t"}, {1}, {id}}); }

  /// Each bag gets a row of `gradient`. With no bags, the rank idles.
  void give(Bags const& bags, Floats const& gradient) {
    lookup.forward(bags, world.stream());
    if (!bags.keys.empty()) test::upload(world, lookup.gradients(world.stream())["t"], gradient);
    lookup.backward(world.stream());
  }

  Group world;
  test::ShardedTables tables;
  sl::Lookup<test::Place> lookup{tables};
};

/// A user's own rule: it counts each row's updates, and moves by the gradient over that count.
struct Harmonic {
  static constexpr char const* name = "harmonic";
  static constexpr std::array<char const*, 0> element_state{};
  static constexpr char const* row_state = "visits";

  using Coefficients = float;

  SHARDLIB_HOST_DEVICE static float coefficients(sl::RowRates rates) {
    return static_cast<float>(rates.lr);
  }
  SHARDLIB_HOST_DEVICE static float for_row(float& visits, float mean, float rate) {
    return rate / (visits += mean);
  }

  template <class Pack>
  SHARDLIB_INLINE static Pack term(Pack const& /*weight*/, Pack const& /*gradient*/,
                                   float /*rate*/) {
    return 1;
  }

  template <class Pack>
  SHARDLIB_INLINE static void advance(Pack& weight, Pack const& gradient, Pack* /*state*/,
                                      float rate) {
    weight = weight - gradient * rate;
  }
};

}  // namespace

TEST_CASE("keyed jagged input is pooled by key, with whole bags' means and zeros for empty ones") {
  test::on_ranks(2, [](Group& world) {
    Counting sums{world, {{"x", 10, 2, sl::DType::float32, sl::Pooling::sum, {"a", "b"}}}};
    std::array<std::string, 2> const keys{"a", "b"};
    std::array<Index, 5> const offsets{0, 2, 2, 3, 4};
    std::array<Index, 4> const ids{5, 6, 7, 8};
    auto const output =
        sums.lookup.forward({.keys = keys, .ids = ids, .offsets = offsets}, world.stream());
    CHECK(test::download(world, output.pooled()) == Floats{11, 11, 7, 7, 0, 0, 8, 8});

    Counting means{world, {{"t", 10, 1, sl::DType::float32, sl::Pooling::mean}}};
    bool const first = world.rank() == 0;
    CHECK(means.look_up(first ? Bags{{"t"}, {3, 0}, {1, 2, 9}} : Bags{{"t"}, {0}}) ==
          (first ? Floats{4, 0} : Floats{0}));
  });
}

TEST_CASE("bad ids are refused on every rank, and change nothing") {
  test::on_ranks(2, [](Group& world) {
    Counting counting{world, {{"table", 10, 1, sl::DType::float32, sl::Pooling::sum, {"t"}}}};
    sl::SparseOptimizer sgd{counting.tables, sl::rows::Sgd{}, {.lr = 1}};
    counting.give({{"t"}, {1}, {3}}, {1});
    auto const refused = [&](sl::KeyedJagged const& bad,
                             std::initializer_list<std::string_view> parts) {
      check_throws<sl::Error>(
          [&] { counting.lookup.send_ids(world.rank() == 1 ? bad : sl::KeyedJagged{}); }, parts);
    };
    for (Index const id : {Index{10}, Index{-1}, (Index{1} << 32) + 3}) {
      refused(Bags{{"t"}, {1, 0, 2}, {0, 1, id}},
              {"rank 1", "id " + std::to_string(id), "sample 2", "'table'"});
    }
    Bags const three{{"t"}, {}, {1, 2, 3}};
    std::array<Index, 3> const offsets{0, 3, 2};
    refused({.keys = three.keys, .ids = three.ids, .offsets = offsets},
            {"sample 1", "next offset 2"});
    refused(Bags{{"t"}, {-1, 2}, {0}}, {"length -1"});
    refused(Bags{{"t"}, {1}, {0, 1}}, {"hold 1 ids, but it has 2"});
    refused(Bags{{"u"}, {1}, {0}}, {"'u'"});
    refused(Bags{{"t"}, {9}, std::vector<Index>(9)}, {"9 ids", "capacity of 8"});
    check_throws<sl::UsageError>([&] { counting.lookup.look_up(); }, {"`send_ids` first"});
    sl::step(sgd, sl::NoClip{}, world.stream());
    CHECK((counting.row(3) == Floats{2} && counting.row(0) == Floats{0}));
  });
}

TEST_CASE("a row is updated once, from all its gradients, under any plan") {
  test::once_on_ranks(2, [](Group& world) {
    bool const first = world.rank() == 0;
    for (sl::TableSharding const sharding : test::all_shardings) {
      Counting counting{world, {{"t", 10, 2}}, sharding};
      auto const step = [&](auto& optimizer) {
        return sl::step(optimizer, sl::NoClip{}, world.stream()).read();
      };
      {
        sl::SparseOptimizer rowwise{counting.tables, {}, {.lr = 0.1}};
        counting.give({{"t"}, {1}, {1}},
                      first ? Floats{2, 4} : Floats{4, 4});  // their mean is (3, 4)
        CHECK(step(rowwise).grad_norm == 5);
        test::for_each_element(rowwise, [](auto const& shard, Index row, float sum) {
          CHECK(shard.tensor->name == "t.row_sum");
          CHECK(sum == (row == 1 ? 12.5 : 0));
        });
        CHECK(counting.row(1)[0] == doctest::Approx(0.915147));
        CHECK(counting.row(1)[1] == doctest::Approx(0.886863));
        check_throws<sl::UsageError>([&] { sl::SparseOptimizer{counting.tables}; },
                                     {"'t' already has an optimizer"});
      }
      {
        sl::SparseOptimizer adagrad{counting.tables, sl::rows::Adagrad{}, {.lr = 1}};
        counting.give(first ? Bags{{"t"}, {2}, {3, 3}} : Bags{}, {1, 1});
        step(adagrad);
        CHECK(counting.row(3) == Floats{2, 2});
        test::for_each_element(
            adagrad, [](auto const&, Index i, float sum) { CHECK(sum == (i / 2 == 3 ? 4 : 0)); });
      }
      sl::SparseOptimizer own{counting.tables, Harmonic{}, {.lr = 2}};
      for (Index const id : {7, 7, 8}) {
        counting.give({{"t"}, {1}, {id}}, {1, -2});
        CHECK(sl::measure(own, sl::Norm::l1, world.stream()).read().grad_norm == 3);
        CHECK(sl::step(own, sl::LogNorm<sl::Max>{}, world.stream()).read().grad_norm == 2);
      }
      CHECK((counting.row(7) == Floats{4, 13} && counting.row(8) == Floats{6, 12}));
    }
    Counting counting{world, {{"t", 10, 2}}};
    check_throws<sl::UsageError>(
        [&] { sl::SparseOptimizer{counting.tables, {}, {.weight_decay = 0.1}}; }, {"Decay::l2"});
  });
}

TEST_CASE("decay reaches only the rows that were used, and a skipped step none") {
  test::once_on_ranks(2, [](Group& world) {
    Counting counting{world, {{"t", 10, 1}}};
    sl::SparseOptimizer rowwise{
        counting.tables, {.decay = sl::rows::Decay::decoupled}, {.weight_decay = 10}};
    for (float const gradient : {3.0F, std::numeric_limits<float>::infinity()}) {
      counting.give({{"t"}, {1, 1}, {2, 8}}, {3, world.rank() == 1 ? gradient : 3});
      CHECK(sl::step(rowwise, sl::NoClip{}, world.stream()).read().skipped == (gradient != 3));
      CHECK(counting.row(2)[0] == doctest::Approx(0.9 * 2 - 0.01));
      CHECK(counting.row(8)[0] == doctest::Approx(0.9 * 8 - 0.01));
      CHECK(counting.row(5)[0] == 5);
      test::for_each_element(rowwise, [](auto const&, Index row, float sum) {
        CHECK(sum == (row == 2 || row == 8 ? 9 : 0));
      });
    }
  });
}

TEST_CASE("two lookups overlap, never see stale rows, and may update in backward") {
  test::on_ranks(3, [](Group& world) {
    Counting counting{world, {{"t", 10, 1}}};
    sl::SparseOptimizer sgd{counting.tables, sl::rows::Sgd{}, {.lr = 1, .in_backward = true}};
    sl::Lookup next{counting.tables};
    next.send_ids(Bags{{"t"}, {1, 1}, {9, 2}});
    next.look_up();
    counting.give({{"t"}, {1}, {9}}, {3.0F * static_cast<float>(world.rank())});
    CHECK(test::download(world, next.return_rows(world.stream())["t"]) == Floats{6, 2});
    CHECK(!counting.tables.has_pending_gradients());
    CHECK(sgd.last_report(world.stream()).read().updates == 1);
    check_throws<sl::UsageError>([&] { sl::step(sgd, sl::NoClip{}, world.stream()); },
                                 {"updates in backward"});
  });
}

TEST_CASE("narrow tables take updates that are far below their precision, alike under any plan") {
  for (sl::DType const dtype : {sl::DType::bfloat16, sl::DType::float16}) {
    test::SharedArray<float> const alone(300);
    for (int const ranks : {1, 3}) {
      test::once_on_ranks(ranks, [&](Group& world) {
        sl::Tables const declared{
            {"t", 4, 300, dtype, sl::Pooling::none, {}, sl::init::Uniform{1.5, 1.5}}};
        test::ShardedTables tables{
            world, declared, test::plan_with(declared, sl::TableSharding::column_wise, ranks)};
        sl::SparseOptimizer sgd{tables, sl::rows::Sgd{}, {.lr = 1}};
        sl::Lookup lookup{tables};
        Bags const bags{{"t"}, {1}, {2}};
        double const change = dtype == sl::DType::bfloat16 ? 0x1p-10 : 0x1p-13;
        for (int step = 0; step < 40; ++step) {
          lookup.forward(bags, world.stream());
          test::upload(world, lookup.gradients(world.stream())["t"],
                       Floats(300, static_cast<float>(change)));
          lookup.backward(world.stream());
          sl::step(sgd, sl::NoClip{}, world.stream());
        }
        Floats const row = test::download(world, lookup.forward(bags, world.stream())["t"]);
        CHECK((1.5 - std::accumulate(row.begin(), row.end(), 0.0) / 300) / (40 * change) ==
              doctest::Approx(1).epsilon(0.05));
        if (ranks == 1) std::ranges::copy(row, alone.begin());
        CHECK(std::ranges::equal(row, alone));
      });
    }
  }
}

TEST_CASE("a dense optimizer takes the tables that are left, and there is none if none is") {
  test::on_ranks(2, [](Group& world) {
    Counting counting{world, {{"t", 10, 1}, {"sparse", 3, 1}}};
    sl::SparseOptimizer sparse{
        counting.tables, sl::rows::Sgd{}, {.only = sl::name_contains("sparse")}};
    sl::DenseTables left{counting.tables};
    auto const adamw = sl::dense_optimizer(left, sl::AdamWOptions{.lr = 0.5, .weight_decay = 0.5});
    counting.give({{"t", "sparse"}, {1, 0}, {8}}, {2});
    CHECK(sl::step(std::tie(*adamw, sparse), sl::NoClip{}, world.stream()).read().grad_norm == 2);
    CHECK(counting.look_up({{"t", "sparse"}, {1, 1, 0, 0}, {8, 4}}) == Floats{5.5, 3});
    CHECK(adamw->shards().back().tensor->name == "t.exp_avg_sq");
    sl::DenseTables nothing{counting.tables};
    CHECK(sl::dense_optimizer(nothing) == nullptr);
  });
}

TEST_CASE("a weight covers only its own lookups, and a batch of no samples has none") {
  test::on_ranks(2, [](Group& world) {
    Counting counting{world, {{"t", 10, 1}}};
    sl::SparseOptimizer sgd{counting.tables, sl::rows::Sgd{}, {.lr = 1}};
    counting.tables.begin_backward_pass({3}, 2, world.stream());
    for (Index const id : {1, 2, 3}) counting.give({{"t"}, {1}, {id}}, {4});
    counting.give({{"t"}, {}, {}}, {});
    CHECK(sl::step(sgd, sl::NoClip{}, world.stream()).read().total_weight == 8);
    CHECK(counting.look_up({{"t"}, {1, 1, 1}, {1, 2, 3}}) == Floats{-2, -1, 2});
  });
}

TEST_CASE("one rank's bad weight is refused on every rank, and its round is never applied") {
  test::on_ranks(3, [](Group& world) {
    Counting counting{world, {{"t", 10, 1}}};
    sl::SparseOptimizer sgd{counting.tables, sl::rows::Sgd{}, {.lr = 1}};
    auto const number = static_cast<float>(world.rank());
    auto const loss = test::upload(world, Floats{4 * number});
    auto const give = [&] {
      counting.tables.begin_backward_pass({number, loss.data()}, world.stream());
      counting.give({{"t"}, {1}, {5}}, {number});
    };
    give();
    for (float const bad : {-1.0F, std::numeric_limits<float>::quiet_NaN()}) {
      auto const weigh_and_look_up = [&] {
        counting.tables.begin_backward_pass({number == 1 ? bad : 1}, world.stream());
        counting.row(5);
      };
      check_throws<sl::UsageError>(weigh_and_look_up, {"on rank 1", "finite number"});
    }
    if (test::Place::memory == sl::Memory::device) {
      check_throws<sl::UsageError>(
          [&] { static_cast<void>(sl::step(sgd, sl::NoClip{}, world.stream()).read()); },
          {"applied nothing", "finite number"});
      give();
    }
    sl::StepReport const report = sl::step(sgd, sl::NoClip{}, world.stream()).read();
    CHECK(report.total_weight == 3);
    CHECK(report.loss == doctest::Approx((4 + 2 * 8) / 3.0));
    CHECK(counting.row(5)[0] == doctest::Approx(5 - (1 + 2 * 2) / 3.0));
  });
}

TEST_CASE("a round with a bad weight updates nothing in backward") {
  test::on_ranks(2, [](Group& world) {
    Counting counting{world, {{"t", 10, 1}}};
    sl::SparseOptimizer const sgd{counting.tables, sl::rows::Sgd{}, {.lr = 1, .in_backward = true}};
    auto const give = [&](float last_ranks_weight) {
      counting.row(5);
      test::upload(world, counting.lookup.gradients(world.stream())["t"],
                   Floats{world.rank() == 0 ? 8.0F : 4.0F});
      counting.tables.begin_backward_pass({world.rank() == 0 ? 1 : last_ranks_weight},
                                          world.stream());
      counting.lookup.backward(world.stream());
      return counting.row(5)[0];
    };
    check_throws<sl::UsageError>([&] { give(-3); }, {"-3 on rank 1"});
    CHECK(give(3) == 0);
  });
}

TEST_CASE("tables that step alone refuse to ignore a model's weights, told before or after") {
  test::on_ranks(2, [](Group& world) {
    test::Ones model{world};
    Counting counting{world, {{"t", 10, 1}}};
    sl::SparseOptimizer sgd{counting.tables, sl::rows::Sgd{}, {.lr = 1}};
    for (bool const is_model_first : {true, false}) {
      auto const run = [&](float weight) {
        if (is_model_first) model.give(1, sl::MicroBatch{weight});
        counting.give({{"t"}, {1}, {5}}, {1});
        if (!is_model_first) model.give(1, sl::MicroBatch{weight});
        model.step();
        return sl::step(sgd, sl::NoClip{}, world.stream()).read();
      };
      check_throws<sl::UsageError>([&] { run(world.rank() == 0 ? 1 : 3); }, {"unequal weights"});
      sl::discard(sgd, world.stream());
      CHECK(!run(3).skipped);
    }
    CHECK(counting.row(5)[0] == 3);
  });
}

TEST_CASE("a ready plan must fit the memory that is given") {
  test::on_ranks(2, [](Group& world) {
    sl::Tables const declared{{"t", 1000, 8, sl::DType::bfloat16}};
    sl::MaybeShardOptions options{
        sl::EmbeddingPlan{2, {{"t", sl::TableSharding::table_wise, {1}}}}};
    CHECK(sl::maybe_shard(world, declared, options).shards().size() == 1);
    options.planner.memory_bytes = 1000;
    test::check_throws<sl::OutOfMemoryError>([&] { sl::maybe_shard(world, declared, options); },
                                             {"rank 1", "short by"});
  });
}

TEST_CASE("tables and a dense model share a clip and a skip, and resume under another plan") {
  test::ScratchFolder const folder;
  sl::Tables const declared{{"t", 10, 6, sl::DType::float32, sl::Pooling::none}, {"other", 3, 5}};
  auto const run = [&](int ranks, sl::TableSharding sharding, int first_step, int end,
                       char const* name) {
    test::once_on_ranks(ranks, [&](Group& world) {
      test::Ones<test::ExactFp32> dense{world};
      Counting counting{world, declared, sharding};
      sl::SparseOptimizer rowwise{
          counting.tables, {}, {.only = [](auto const& table) { return table.name == "t"; }}};
      sl::SparseOptimizer adam{
          counting.tables, sl::rows::Adam{}, {.only = sl::name_contains("other")}};
      sl::State const state{dense.fsdp, dense.sgd, counting.tables, rowwise, adam};
      if (first_step > 0) sl::load(world, folder.path() / "saved", state);
      for (int step = first_step; step < end; ++step) {
        bool const has_data = world.rank() == 0;
        dense.give(1, {.weight = has_data ? 1.0F : 0.0F});
        counting.lookup.forward(has_data ? Bags{{"t", "other"}, {1, 1}, {step % 2 * 7, 2}} : Bags{},
                                world.stream());
        auto const gradients = counting.lookup.gradients(world.stream());
        test::upload(world, gradients["t"],
                     Floats(6, step == 1 ? std::numeric_limits<float>::infinity() : 1));
        test::upload(world, gradients["other"], Floats{2, 2, 0, 0, 0});
        counting.lookup.backward(world.stream());
        if (step == 0)
          check_throws<sl::UsageError>(
              [&] { sl::save(world, folder.path() / "early", counting.tables); }, {"between"});
        auto const report =
            sl::step(std::tie(dense.sgd, rowwise, adam), sl::Clip<sl::L2>{6}, world.stream())
                .read();
        CHECK((step == 1 ? report.skipped : report.grad_norm == 12));
      }
      CHECK(dense.weight() == doctest::Approx(1 - 0.5 * (end - 1)));
      if (first_step == 0 && end == 3) {
        sl::save(world, folder.path() / "saved", state);
      } else {
        sl::export_weights(world, folder.path() / name, state);
      }
    });
    std::ostringstream bytes;
    bytes << std::ifstream{folder.path() / name / "model.safetensors"}.rdbuf();
    return bytes.str();
  };
  std::string const expected = run(1, sl::TableSharding::table_wise, 0, 5, "unbroken");
  CHECK(expected.find("other.exp_avg_sq") != std::string::npos);
  for (std::size_t i = 0; i < test::all_shardings.size(); ++i) {
    run(4, test::all_shardings[i], 0, 3, "none");
    sl::TableSharding const next = test::all_shardings[(i + 1) % test::all_shardings.size()];
    // Blocks of columns add a row's squares in another order, so the last bits may differ.
    std::string const resumed = run(3, next, 3, 5, "resumed");
    CHECK(resumed.size() == expected.size());
    auto const value = [](std::string const& file, std::size_t at) {
      return std::bit_cast<float>(*reinterpret_cast<std::array<char, 4> const*>(&file[at]));
    };
    int misses = 0;
    for (std::size_t at = 0; at < std::min(resumed.size(), expected.size()); at += 4) {
      misses += resumed.compare(at, 4, expected, at, 4) != 0 &&
                !(std::abs(value(resumed, at) / value(expected, at) - 1) < 1e-6);
    }
    CHECK(misses == 0);
  }
}
