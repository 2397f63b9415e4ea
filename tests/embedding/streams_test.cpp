#include <algorithm>
#include <limits>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "cuda_double/control.hpp"
#include "support/bags.hpp"

// On the double only.

namespace {

/// Tables of every pooling, with two features each. Ids repeat in the small ones, and so merge.
sl::Tables tables_of_each_kind(int copies) {
  sl::Tables tables;
  for (int copy = 0; copy < copies; ++copy) {
    for (auto const pooling : {sl::Pooling::sum, sl::Pooling::mean, sl::Pooling::none}) {
      for (sl::Index const rows : {4, 500}) {
        std::string const name = "t" + std::to_string(tables.all().size());
        tables.add({name, rows, 24, sl::DType::float32, pooling, {name + "a", name + "b"}});
      }
    }
  }
  return tables;
}

/// A batch of 5 samples, with its arrays both on the host and on the device.
struct TwinBags {
  TwinBags(test::Group const& world, sl::Tables const& tables) {
    for (auto const& feature : tables.features()) {
      host.keys.push_back(feature.name);
      for (sl::Index const length : {7, 0, 12, 1, 9}) {
        host.lengths.push_back(length);
        for (sl::Index i = 0; i < length; ++i) {
          host.ids.push_back((std::ssize(host.ids) * 37 + world.rank()) %
                             tables.all()[feature.table].rows);
          host.weights.push_back(0.1F * static_cast<float>(i + 1));
        }
      }
    }
    lengths = test::upload(world, host.lengths);
    ids = test::upload(world, host.ids);
    weights = test::upload(world, host.weights);
    world.synchronize(world.stream());
  }

  [[nodiscard]] sl::KeyedJagged on_device() const { return {host.keys, lengths, ids, weights}; }

  test::Bags host;
  sl::Buffer<sl::Index, sl::Cuda> lengths;
  sl::Buffer<sl::Index, sl::Cuda> ids;
  sl::Buffer<float, sl::Cuda> weights;
};

struct SparseTraining {
  SparseTraining(test::Group const& world, sl::Tables declared, sl::TableSharding sharding,
                 sl::Wire wire = sl::Wire::fp32)
      : described{std::move(declared)},
        tables{world, described, plan_for(world, sharding, wire)},
        bags{world, described} {}

  /// The output is its own gradient.
  void backward(sl::Embeddings<float const> const& output, test::Stream stream) {
    sl::Cuda::copy(lookup.gradients(stream).pooled().data(), output.pooled().data(),
                   sizeof(float) * static_cast<std::size_t>(output.pooled().size()), stream);
    lookup.backward(stream);
  }

  void update(test::Stream stream) { sl::step(adagrad, sl::Clip<sl::L2>{0.5}, stream); }

  /// Checks the host's waits in a step after the first few, and returns all that it queues.
  sl::Index check_steady_step(sl::KeyedJagged const& input) {
    test::Stream const stream = tables.group().stream();
    cuda_double::Counters forward;
    cuda_double::Counters rest;
    for (int step = 0; step < 3; ++step) {
      std::optional<sl::Embeddings<float const>> output;
      forward = cuda_double::cost_of([&] { output.emplace(lookup.forward(input, stream)); });
      rest = cuda_double::cost_of([&] { backward(*output, stream), update(stream); });
    }
    CHECK(forward.host_waits == 1);
    CHECK(forward.device_to_host_copies == 1);
    CHECK(rest.host_waits == 0);
    CHECK(rest.device_to_host_copies == 0);
    CHECK(forward.allocations + rest.allocations == 0);
    return forward.launches + forward.copies + forward.collectives + rest.launches + rest.copies +
           rest.collectives;
  }

  [[nodiscard]] sl::EmbeddingPlan plan_for(test::Group const& world, sl::TableSharding sharding,
                                           sl::Wire wire) const {
    sl::EmbeddingPlan plan = test::plan_with(described, sharding, world.size());
    plan.forward = plan.backward = {wire};
    return plan;
  }

  sl::Tables described;
  test::ShardedTables tables;
  TwinBags bags;
  sl::SparseOptimizer<sl::rows::RowwiseAdagrad, sl::Cuda> adagrad{tables};
  sl::Lookup<sl::Cuda> lookup{tables};
};

}  // namespace

TEST_CASE("a steady lookup makes the host wait once, and its backward and step never") {
  test::once_on_ranks(2, [](test::Group& world) {
    for (sl::TableSharding const sharding : test::all_shardings) {
      CAPTURE(static_cast<int>(sharding));
      SparseTraining training{world, tables_of_each_kind(1), sharding};
      training.check_steady_step(training.bags.on_device());
      training.check_steady_step(training.bags.host);
    }
    SparseTraining open{world,
                        {{.name = "open", .rows = 500, .width = 8, .open_ids = true}},
                        sl::TableSharding::row_wise};
    open.check_steady_step(open.bags.on_device());
  });
}

TEST_CASE("what a sparse step queues does not grow with tables, features or ranks" *
          doctest::test_suite("sweeps")) {
  for (sl::TableSharding const sharding : test::all_shardings) {
    CAPTURE(static_cast<int>(sharding));
    sl::Wire const wire = sharding == sl::TableSharding::row_wise ? sl::Wire::int8 : sl::Wire::fp32;
    auto const most_on_a_rank = [&](int ranks, int copies) {
      test::SharedArray<sl::Index> const queued{static_cast<std::size_t>(ranks)};
      test::once_on_ranks(ranks, [&](test::Group& world) {
        SparseTraining training{world, tables_of_each_kind(copies), sharding, wire};
        queued[world.rank()] = training.check_steady_step(training.bags.on_device());
      });
      return std::ranges::max(queued);
    };
    sl::Index const for_few = most_on_a_rank(4, 1);
    CHECK(most_on_a_rank(4, 3) == for_few);
    CHECK(most_on_a_rank(8, 1) <= for_few);
  }
}

TEST_CASE("open ids are admitted and evicted with no more waits, and in launches for all tables") {
  auto const launches_for = [](int count) {
    test::SharedArray<sl::Index> const queued{2};
    test::once_on_ranks(2, [&](test::Group& world) {
      sl::Tables described;
      test::Bags bags;
      for (int t = 0; t < count; ++t) {
        bags.keys.push_back("t" + std::to_string(t));
        bags.lengths.push_back(20);
        described.add({.name = bags.keys.back(), .rows = 100, .width = 4, .open_ids = true});
      }
      test::ShardedTables tables{world, described,
                                 test::plan_with(described, sl::TableSharding::row_wise, 2)};
      sl::SparseOptimizer adagrad{tables};
      sl::Lookup lookup{tables};
      sl::Index fewest = std::numeric_limits<sl::Index>::max();
      for (sl::Index step = 0; step < 18; ++step) {
        bags.ids.clear();
        for (sl::Index i = 0; i < 20L * count; ++i)
          bags.ids.push_back(step % 3 * 40 + i % 20 * 2 + world.rank());
        cuda_double::Counters const cost = cuda_double::cost_of([&] {
          lookup.forward(bags, world.stream());
          lookup.gradients(world.stream());
          lookup.backward(world.stream());
          sl::step(adagrad, sl::Clip<sl::L2>{0.5}, world.stream());
        });
        if (step < 6) continue;
        CHECK(cost.host_waits == 1);
        fewest = std::min(fewest, cost.launches + cost.collectives);  // some steps rebuild a map
      }
      CHECK(tables.id_counts("t0").evictions > 300);
      queued[world.rank()] = fewest;
    });
    return std::ranges::max(queued);
  };
  CHECK(launches_for(1) == launches_for(3));
}

TEST_CASE("ids that the caller's stream has yet to write give the bits of the host's ids") {
  test::once_on_ranks(2, [](test::Group& world) {
    sl::Cuda::Stream const slow;
    auto const trained_output = [&](bool is_on_device) {
      SparseTraining training{world, tables_of_each_kind(1), sl::TableSharding::row_wise};
      TwinBags const late{world, training.described};
      auto const lookup = [&] {
        if (!is_on_device) return training.lookup.forward(late.host, slow);
        auto const for_each_array = [&](auto const& visit) {
          visit(late.lengths, training.bags.lengths);
          visit(late.ids, training.bags.ids);
          visit(late.weights, training.bags.weights);
        };
        for_each_array([&](auto const& to, auto const& from) {
          sl::Cuda::copy(to.data(), from.data(), to.bytes(), slow);
        });
        training.lookup.send_ids(late.on_device(), slow);
        // The input is the caller's again, even on a stream that overtakes the side stream.
        for_each_array([&](auto const& to, auto const& /*from*/) {
          sl::Cuda::zero(to.data(), to.bytes(), slow);
        });
        world.synchronize(slow);
        training.lookup.look_up();
        return training.lookup.return_rows(slow);
      };
      for (int step = 0; step < 2; ++step) training.backward(lookup(), slow), training.update(slow);
      auto const output = lookup().pooled();
      world.synchronize(slow);
      return test::download(world, output);
    };
    std::vector const expected = trained_output(false);
    for (auto* const starved : {slow.get(), world.side_stream().get()}) {
      cuda_double::starve(starved);
      CHECK(test::same_bits(trained_output(true), expected));
    }
  });
}

TEST_CASE("a micro-batch is not weighed while the caller's stream still reads the totals") {
  test::once_on_ranks(1, [](test::Group& world) {
    SparseTraining training{world, tables_of_each_kind(1), sl::TableSharding::row_wise};
    auto const seen = test::upload(world, std::vector{0.0});
    sl::Cuda::Stream const slow;
    training.tables.begin_backward_pass({3}, world.stream());
    training.backward(training.lookup.forward(training.bags.host, world.stream()), world.stream());
    training.tables.begin_access(slow);
    world.synchronize(slow);
    cuda_double::starve(slow.get());
    sl::Cuda::copy(seen.data(), &training.tables.totals()->weight, sizeof(double), slow);
    training.tables.begin_backward_pass({5}, slow);
    world.synchronize(slow);
    CHECK(test::download(world, seen)[0] == 3);
  });
}

TEST_CASE("open ids are not admitted while the caller's stream still reads the rows") {
  test::once_on_ranks(1, [](test::Group& world) {
    test::ShardedTables tables{world,
                               {{.name = "t", .rows = 1, .width = 4, .open_ids = true}},
                               {1, {{"t", sl::TableSharding::table_wise, {0}}}}};
    auto const ids = std::ranges::find(tables.shards(), "t.open_ids",
                                       [](sl::Shard const& shard) { return shard.tensor->name; });
    sl::Lookup lookup{tables};
    auto const seen = test::upload(world, std::vector<sl::Index>{0});
    sl::Cuda::Stream const slow;
    lookup.forward(test::Bags{{"t"}, {1}, {7}}, slow);
    tables.begin_access(slow);
    world.synchronize(slow);
    cuda_double::starve(slow.get());
    sl::Cuda::copy(seen.data(), ids->data, sizeof(sl::Index), slow);
    lookup.forward(test::Bags{{"t"}, {1}, {8}}, slow);
    world.synchronize(slow);
    CHECK(test::download(world, seen)[0] == 7);
  });
}

TEST_CASE("bad ids, lengths or offsets on one rank's device throw on every rank") {
  test::once_on_ranks(3, [](test::Group& world) {
    sl::Tables const described{
        {.name = "t", .rows = 9, .width = 1, .init = sl::init::Uniform{1, 1}}};
    test::ShardedTables tables{world, described,
                               test::plan_with(described, sl::TableSharding::row_wise, 3)};
    sl::Lookup lookup{tables};
    using Indices = std::vector<sl::Index>;
    auto const look_up = [&](Indices ids, Indices lengths, Indices offsets) {
      if (world.rank() != 1) ids = {0, 8, 4}, lengths = {2, 1}, offsets = {};
      std::vector<std::string> const keys{"t"};
      auto const output = lookup.forward({keys,
                                          test::upload(world, lengths),
                                          test::upload(world, ids),
                                          {},
                                          test::upload(world, offsets)},
                                         world.stream());
      return test::download(world, output["t"]);
    };
    constexpr sl::Index huge = std::numeric_limits<sl::Index>::max();
    test::check_throws<sl::UsageError>([&] { look_up({0, 9, 4}, {2, 1}, {}); }, {"id 9"});
    test::check_throws<sl::UsageError>([&] { look_up({0, 1, -huge}, {2, 1}, {}); }, {"sample 1"});
    test::check_throws<sl::ShapeError>([&] { look_up({0, 1, 4}, {4, -1}, {}); }, {"length 4"});
    test::check_throws<sl::ShapeError>([&] { look_up({0}, {huge, huge, 3}, {}); }, {"length"});
    test::check_throws<sl::ShapeError>([&] { look_up({0, 1, 4}, {1, 1}, {}); }, {"hold 2 ids"});
    test::check_throws<sl::ShapeError>([&] { look_up({0, 1, 4}, {}, {1, 2, 3}); },
                                       {"first offset"});
    test::check_throws<sl::ShapeError>([&] { look_up({0, 1, 4}, {}, {0, huge, 3}); }, {"offset"});
    CHECK(look_up({0, 1, 4}, {}, {0, 2, 3}) == std::vector{2.F, 1.F});
  });
}
