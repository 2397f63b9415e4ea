#include <cmath>
#include <map>
#include <random>
#include <vector>

#include "support/bags.hpp"

// Every sharding and rule, beside a plain loop in double precision.

namespace {

using test::Group;
using test::Index;

constexpr int table_steps = 3;
constexpr int table_micro_batches = 6;
constexpr double table_rate = 0.05;
constexpr double table_decay = 0.01;
constexpr double table_max_norm = 2;

/// One for each rule, in the order of `PlainTables::update`.
sl::Tables four_tables() {
  return {{"wide", 37, 133, sl::DType::float32, sl::Pooling::sum, {"wide_a", "wide_b"}},
          {"mean", 3, 64, sl::DType::float32, sl::Pooling::mean},
          {"tokens", 101, 7, sl::DType::float32, sl::Pooling::none, {}, sl::init::Normal{0, 0.3}},
          {"long", 900, 16, sl::DType::float32, sl::Pooling::mean}};
}

test::Bags bags_of(int step, int micro_batch) {
  std::mt19937 random{static_cast<unsigned>(100 * step + micro_batch)};
  test::Bags bags{{"tokens", "wide_b", "long", "mean", "wide_a"}};
  for (auto const& [rows, longest] :
       {std::pair{101U, 4U}, {37U, 2U}, {900U, 30U}, {3U, 4U}, {37U, 12U}}) {
    for (int sample = 0; sample < 3 + micro_batch; ++sample) {
      bags.lengths.push_back(static_cast<Index>(random() % longest));
      for (Index k = 0; k < bags.lengths.back(); ++k)
        bags.ids.push_back(static_cast<Index>(random() % rows));
    }
  }
  for (std::size_t k = 0; micro_batch % 2 == 1 && k < bags.ids.size(); ++k)
    bags.weights.push_back(float(random() % 9) / 4 - 1);
  return bags;
}

/// The loss is half the squared distance from this.
double target_at(std::size_t element) { return static_cast<double>(element % 11) / 10 - 0.5; }
float weight_of(int micro_batch) { return static_cast<float>(1 + micro_batch % 3); }

class PlainTables {
 public:
  using Values = std::vector<double>;

  PlainTables() {
    for (sl::Table const& table : tables_.all()) {
      Values& values = weights[table.name] = Values(table.rows * table.width);
      for (Index i = 0; double& value : values)
        value = float(sl::detail::TableInit::of(table)({5, table.name}, i++));
      first_[table.name] = second_[table.name] = Values(values.size());
    }
    for (int step = 0; step < table_steps; ++step) train(step);
  }

  std::map<std::string, Values> weights;
  std::map<std::tuple<int, int, std::string>, Values> outputs;
  std::vector<double> norms;

 private:
  void train(int step) {
    gradients_.clear();
    double total = 0;
    for (int m = 0; m < table_micro_batches; ++m) {
      test::Bags const bags = bags_of(step, m);
      for (std::size_t key = 0; key < bags.keys.size(); ++key)
        outputs[{step, m, bags.keys[key]}] = pass(bags, key, weight_of(m));
      total += weight_of(m);
    }
    double norm = 0;
    for (auto const& [row, gradient] : gradients_) {
      for (double const value : gradient) norm = std::hypot(norm, value / total);
    }
    norms.push_back(norm);
    for (auto& [row, gradient] : gradients_) {
      for (double& value : gradient) value *= std::min(1.0, table_max_norm / (norm + 1e-6)) / total;
      update(row.first, row.second, gradient, step + 1);
    }
  }

  Values pass(test::Bags const& bags, std::size_t key, double batch_weight) {
    std::size_t const t =
        tables_.features()[tables_.find_feature(bags.keys[key]).value_or(0)].table;
    sl::Table const& table = tables_.all()[t];
    std::size_t const samples = bags.lengths.size() / bags.keys.size();
    auto const first_bag = bags.lengths.begin() + static_cast<Index>(key * samples);
    Index const first = std::accumulate(bags.lengths.begin(), first_bag, Index{0});
    bool const is_pooled = table.pooling != sl::Pooling::none;
    std::vector<std::tuple<Index, Index, double>> terms;  // output row, id, factor
    for (Index sample = 0, k = first; sample < static_cast<Index>(samples); ++sample) {
      double const share =
          table.pooling == sl::Pooling::mean ? 1.0 / static_cast<double>(first_bag[sample]) : 1;
      for (Index const end = k + first_bag[sample]; k < end; ++k) {
        terms.emplace_back(is_pooled ? sample : k - first, bags.ids[k],
                           share * (bags.weights.empty() ? 1 : bags.weights[k]));
      }
    }
    Values output((is_pooled ? samples : terms.size()) * table.width);
    for (auto const& [row, id, factor] : terms) {
      for (Index j = 0; j < table.width; ++j)
        output[row * table.width + j] += factor * weights[table.name][id * table.width + j];
    }
    for (auto const& [row, id, factor] : terms) {
      Values& gradient = gradients_[{t, id}];
      gradient.resize(table.width);
      for (Index j = 0, at = row * table.width; j < table.width; ++j) {
        gradient[j] += batch_weight * factor * (output[at + j] - target_at(at + j));
      }
    }
    return output;
  }

  void update(std::size_t t, Index row, Values const& gradient, int count) {
    std::string const& name = tables_.all()[t].name;
    double* const w = &weights[name][row * gradient.size()];
    double* const m = &first_[name][row * gradient.size()];
    double* const v = &second_[name][row * gradient.size()];
    for (std::size_t j = 0; t == 0 && j < gradient.size(); ++j) {
      *v += std::pow(gradient[j] + table_decay * w[j], 2) / static_cast<double>(gradient.size());
    }
    for (std::size_t j = 0; j < gradient.size(); ++j) {
      double const g = gradient[j] + table_decay * w[j];
      if (t == 0) w[j] -= table_rate * g / (std::sqrt(*v) + 1e-8);
      if (t == 1) w[j] -= table_rate * g / (std::sqrt(v[j] += g * g) + 1e-3);
      if (t == 2) w[j] -= table_rate * g;
      if (t != 3) continue;
      m[j] = 0.9 * m[j] + 0.1 * gradient[j];
      v[j] = 0.999 * v[j] + 0.001 * gradient[j] * gradient[j];
      w[j] -= table_rate *
              (table_decay * w[j] + m[j] / (1 - std::pow(0.9, count)) /
                                        (std::sqrt(v[j] / (1 - std::pow(0.999, count))) + 1e-3));
    }
  }

  sl::Tables tables_ = four_tables();
  std::map<std::pair<std::size_t, Index>, Values> gradients_;
  std::map<std::string, Values> first_;
  std::map<std::string, Values> second_;
};

/// Calls `visit(table, position, weight)` at the end.
template <class Visit>
void train_tables(Group const& world, sl::EmbeddingPlan const& plan, PlainTables const& expected,
                  double tolerance, Visit visit) {
  test::ShardedTables tables{world, four_tables(), plan, {.seed = 5}};
  auto const only = [](char const* name) {
    return sl::SparseOptions{table_rate, table_decay, sl::name_contains(name)};
  };
  sl::SparseOptimizer rowwise{tables, sl::rows::RowwiseAdagrad{.decay = sl::rows::Decay::l2},
                              only("wide")};
  sl::SparseOptimizer adagrad{tables, sl::rows::Adagrad{1e-3}, only("mean")};
  sl::SparseOptimizer sgd{tables, sl::rows::Sgd{}, only("tokens")};
  sl::SparseOptimizer adam{tables, sl::rows::Adam{.eps = 1e-3}, only("long")};
  sl::Lookup lookup{tables};
  int misses = 0;
  auto const compare = [&](double value, double wanted) {
    misses += std::abs(value - wanted) <= tolerance * (1 + std::abs(wanted)) ? 0 : 1;
  };
  for (int step = 0; step < table_steps; ++step) {
    for (int m = world.rank(); m - world.rank() < table_micro_batches; m += world.size()) {
      test::Bags const bags = m < table_micro_batches ? bags_of(step, m) : test::Bags{};
      auto const output = lookup.forward(bags, world.stream());
      auto const gradients = lookup.gradients(world.stream());
      for (std::string const& key : bags.keys) {
        std::vector<float> values = test::download(world, output[key]);
        auto const& wanted = expected.outputs.at({step, m, key});
        CHECK(values.size() == wanted.size());
        for (std::size_t i = 0; i < values.size(); ++i) {
          compare(values[i], wanted[i]);
          values[i] -= static_cast<float>(target_at(i));
        }
        test::upload(world, gradients[key], values);
      }
      tables.begin_backward_pass({bags.keys.empty() ? 0 : weight_of(m)}, world.stream());
      lookup.backward(world.stream());
    }
    compare(sl::step(std::tie(rowwise, adagrad, sgd, adam), sl::Clip<sl::L2>{table_max_norm},
                     world.stream())
                .read()
                .grad_norm,
            expected.norms[step]);
  }
  test::for_each_element(tables, [&](sl::Shard const& shard, Index i, float value) {
    compare(value, expected.weights.at(shard.tensor->name)[i]);
    visit(shard.tensor->name, i, value);
  });
  CHECK(misses == 0);
}

}  // namespace

TEST_CASE("every sharding of tables follows a plain loop, and whole tables keep their bits") {
  PlainTables const expected;
  CHECK(expected.norms[0] > table_max_norm);
  test::SharedArray<float> const alone(37 * 133);
  test::once_on_ranks(1, [&](Group& world) {
    train_tables(world, sl::plan_tables(world, four_tables()), expected, 2e-5,
                 [&](auto const& name, Index i, float value) {
                   if (name == "wide") alone[i] = value;
                 });
  });
  for (int const ranks : {1, 2, 3, 4, 5}) {
    (ranks == 3 ? test::on_ranks : test::once_on_ranks)(ranks, [&](Group& world) {
      for (sl::TableSharding const sharding : test::all_shardings) {
        CAPTURE(to_string(sharding));
        bool const is_whole = sharding == sl::TableSharding::table_wise ||
                              sharding == sl::TableSharding::data_parallel;
        int changed = 0;
        train_tables(world, test::plan_with(four_tables(), sharding, ranks), expected, 2e-5,
                     [&](auto const& name, Index i, float value) {
                       changed += is_whole && name == "wide" && value != alone[i];
                     });
        CHECK(changed == 0);
      }
      train_tables(world, sl::plan_tables(world, four_tables()), expected, 2e-5, [](auto&&...) {});
    });
  }
}

TEST_CASE("a quantised exchange stays close to the plain loop") {
  PlainTables const expected;
  test::once_on_ranks(3, [&](Group& world) {
    using sl::Wire;
    for (auto const& [forward, backward, tolerance] : {std::tuple{Wire::fp16, Wire::bf16, 5e-3},
                                                       {Wire::int8, Wire::fp16, 2e-2},
                                                       {Wire::fp32, Wire::fp8_rowwise, 5e-2},
                                                       {Wire::fp32, Wire::mx4, 0.15}}) {
      for (auto const sharding : {sl::TableSharding::row_wise, sl::TableSharding::column_wise}) {
        CAPTURE(to_string(backward));
        sl::EmbeddingPlan plan = test::plan_with(four_tables(), sharding, 3);
        plan.forward = {forward};
        plan.backward = {backward};
        // Adagrad's first step is as long for a tiny gradient as for any, so rounding can turn it
        // round.
        double drift = 0;
        train_tables(world, plan, expected, 0.2, [&](auto const& name, Index i, float value) {
          if (name == "wide")
            drift = std::max(drift, std::abs(value - expected.weights.at(name)[i]));
        });
        drift = std::ranges::max(world.host().all_gather("a test", drift));
        CHECK((drift > 1e-6 && drift < tolerance));
      }
    }
  });
}

TEST_CASE("a table starts uniform within the root of 1 / rows, under one plan on all ranks") {
  test::once_on_ranks(2, [](Group& world) {
    sl::Tables const declared{{"t", 400, 16}};
    auto tables = sl::maybe_shard(world, declared);
    test::for_each_element(tables, [](auto const& /*shard*/, Index i, float value) {
      CHECK(value == doctest::Approx((2 * sl::RandomKey{0, "t"}.uniform(i) - 1) / 20));
    });
    CHECK(tables.shards().size() == 1);
    sl::EmbeddingPlan const own{2, {{"t", sl::TableSharding::table_wise, {world.rank()}}}};
    test::check_throws<sl::MismatchError>([&] { sl::maybe_shard(world, declared, {own}); },
                                          {"table_wise  0", "table_wise  1"});
  });
}
