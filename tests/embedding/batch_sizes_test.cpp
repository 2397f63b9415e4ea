#include <limits>
#include <map>
#include <random>
#include <vector>

#include "support/bags.hpp"

namespace {

sl::Tables tables_of_uneven_features() {
  return {{"user", 41, 5, sl::DType::float32, sl::Pooling::mean},
          {"item", 300, 9, sl::DType::float32, sl::Pooling::sum, {"shown", "clicked"}},
          {"word", 23, 3, sl::DType::float32, sl::Pooling::none}};
}

struct UnevenBags : test::Bags {
  std::vector<sl::Index> sizes;

  operator sl::KeyedJagged() const {
    return {.keys = keys, .lengths = lengths, .ids = ids, .batch_sizes = sizes};
  }
};

/// Each rank has other sizes, and on the first one key has no bags.
UnevenBags uneven_bags(int rank) {
  UnevenBags bags{{{"shown", "word", "user", "clicked"}}, {7 + rank, 3, 2, sl::Index{4} * rank}};
  std::mt19937 random{static_cast<unsigned>(rank)};
  for (std::size_t key = 0;
       auto const& [rows, longest] : {std::pair{300U, 15U}, {23U, 4U}, {41U, 9U}, {300U, 2U}}) {
    for (sl::Index bag = 0; bag < bags.sizes[key]; ++bag) {
      for (sl::Index k = bags.lengths.emplace_back(random() % longest); k > 0; --k)
        bags.ids.push_back(static_cast<sl::Index>(random() % rows));
    }
    ++key;
  }
  return bags;
}

/// Calls `visit(key, table, output row, id, factor)` for each id.
template <class Visit>
void for_each_term(sl::Tables const& tables, UnevenBags const& bags, Visit visit) {
  auto length = bags.lengths.begin();
  auto id = bags.ids.begin();
  for (std::size_t key = 0; key < bags.keys.size(); ++key) {
    sl::Table const& table =
        tables.all()[tables.features()[tables.find_feature(bags.keys[key]).value_or(0)].table];
    for (sl::Index bag = 0, position = 0; bag < bags.sizes[key]; ++bag, ++length) {
      for (sl::Index k = 0; k < *length; ++k, ++position) {
        visit(bags.keys[key], table, table.pooling == sl::Pooling::none ? position : bag, *id++,
              table.pooling == sl::Pooling::mean ? 1 / static_cast<double>(*length) : 1);
      }
    }
  }
}

}  // namespace

TEST_CASE("each feature may have a batch size of its own") {
  using sl::Index;
  test::once_on_ranks(3, [](test::Group& world) {
    sl::Tables const declared = tables_of_uneven_features();
    auto const first_value = [](sl::Table const& table, Index i) {
      return sl::detail::TableInit::of(table)({0, table.name}, i);
    };
    UnevenBags const bags = uneven_bags(world.rank());
    std::map<std::pair<std::string, Index>, double> outputs;
    for_each_term(declared, bags,
                  [&](auto const& key, auto const& table, Index row, Index id, double factor) {
                    for (Index j = 0; j < table.width; ++j)
                      outputs[{key, row * table.width + j}] +=
                          factor * first_value(table, id * table.width + j);
                  });
    // The gradient of each output is its position, and the ranks' micro-batches weigh the same.
    std::map<std::pair<std::string, Index>, double> gradients;
    for (int rank = 0; rank < world.size(); ++rank) {
      for_each_term(
          declared, uneven_bags(rank),
          [&](auto const& /*key*/, auto const& table, Index row, Index id, double factor) {
            for (Index j = 0; j < table.width; ++j)
              gradients[{table.name, id * table.width + j}] +=
                  factor * static_cast<double>(row * table.width + j) / world.size();
          });
    }

    for (sl::TableSharding const sharding : test::all_shardings) {
      CAPTURE(to_string(sharding));
      test::ShardedTables tables{world, declared,
                                 test::plan_with(declared, sharding, world.size())};
      sl::SparseOptimizer sgd{tables, sl::rows::Sgd{}, {.lr = 1}};
      sl::Lookup lookup{tables};
      auto const output = lookup.forward(bags, world.stream());
      auto const gradient = lookup.gradients(world.stream());
      test::check_throws<sl::UsageError>([&] { static_cast<void>(output.pooled()); },
                                         {"unequal batch sizes"});
      CHECK(output["clicked"].rows == 4 * world.rank());
      int misses = 0;
      for (std::string const& key : bags.keys) {
        std::vector<float> values = test::download(world, output[key]);
        for (Index i = 0; i < std::ssize(values); ++i)
          misses +=
              std::abs(std::exchange(values[i], static_cast<float>(i)) - outputs[{key, i}]) < 1e-5
                  ? 0
                  : 1;
        test::upload(world, gradient[key], values);
      }
      lookup.backward(world.stream());
      sl::step(sgd, sl::NoClip{}, world.stream());
      test::for_each_element(tables, [&](sl::Shard const& shard, Index i, float value) {
        sl::Table const& table =
            declared.all()[declared.find_table(shard.tensor->name).value_or(0)];
        misses +=
            std::abs(first_value(table, i) - gradients[{table.name, i}] - value) < 1e-4 ? 0 : 1;
      });
      CHECK(misses == 0);
    }
  });
}

TEST_CASE("batch sizes that do not fit the bags are refused on every rank") {
  test::once_on_ranks(2, [](test::Group& world) {
    auto tables = sl::maybe_shard(world, tables_of_uneven_features());
    sl::Lookup lookup{tables};
    auto const refuse = [&](std::vector<sl::Index> const& sizes, char const* words) {
      UnevenBags bags = uneven_bags(0);
      if (world.rank() == 1) bags.sizes = sizes;
      test::check_throws<sl::ShapeError>([&] { lookup.send_ids(bags); }, {words});
    };
    refuse({7, 3, 2}, "3 batch sizes for 4 keys");
    refuse({7, 3, 2, 1}, "add up to 13");
    refuse({7, 3, 3, -1}, "batch size -1");
    UnevenBags bags = uneven_bags(1);
    bags.lengths.back() += 1;
    bags.ids.push_back(300);
    test::check_throws<sl::UsageError>([&] { lookup.send_ids(bags); },
                                       {"id 300 in sample 3", "clicked"});
  });
}

TEST_CASE("a micro-batch that weighs nothing touches no row, whatever its gradients hold") {
  test::once_on_ranks(2, [](test::Group& world) {
    sl::Tables const declared{{"t", 5, 3}};
    test::ShardedTables tables{world, declared,
                               test::plan_with(declared, sl::TableSharding::row_wise, 2)};
    sl::SparseOptimizer sgd{tables, sl::rows::Sgd{}, {.lr = 1, .weight_decay = 0.5}};
    sl::Lookup lookup{tables};
    bool const counts = world.rank() == 0;
    lookup.forward(test::Bags{{"t"}, {2}, {1, counts ? 3 : 4}}, world.stream());
    float const gradient = counts ? 0 : std::numeric_limits<float>::quiet_NaN();
    test::upload(world, lookup.gradients(world.stream())["t"], std::vector(3, gradient));
    tables.begin_backward_pass({counts ? 1.0F : 0.0F}, world.stream());
    lookup.backward(world.stream());
    CHECK(sl::step(sgd, sl::NoClip{}, world.stream()).read().grad_norm == 0);
    test::for_each_element(tables, [&](sl::Shard const& /*shard*/, sl::Index i, float value) {
      double const first = sl::detail::TableInit::of(declared.all()[0])({0, "t"}, i);
      CHECK(value == doctest::Approx(i / 3 == 1 || i / 3 == 3 ? first / 2 : first));
    });
  });
}
