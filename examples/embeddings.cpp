// Tables beside dense tensors, and a sparse optimizer on a table in the program's own memory.

#include <shardlib/comm/launch.hpp>
#include <shardlib/embedding/row_gradient_log.hpp>
#include <shardlib/optim/adamw.hpp>
#include <shardlib/optim/sparse_optimizer.hpp>
#include <shardlib/train/maybe_shard.hpp>

#include <cmath>
#include <cstdio>
#include <span>
#include <string>
#include <tuple>
#include <vector>

namespace {

/// Fits a user's row, times a dense vector, to 1. Returns the last error.
float train_jointly(sl::Group<>& world) {
  sl::Tables const described{{.name = "users", .rows = 1000, .width = 4}};
  sl::Model model;
  auto const head = model.add("head", {4}, sl::init::Ones{});

  auto parts = sl::maybe_shard(world, described, model, {.planner = {.micro_batch = 1}});
  sl::SparseOptimizer sparse{parts.tables, sl::rows::Sgd{}, {.lr = 0.1}};
  sl::AdamW adamw{parts.dense, {.lr = 0.001}};
  sl::Lookup lookup{parts.tables};

  std::vector<std::string> const keys{"users"};
  std::vector<sl::Index> const lengths{1};
  std::vector<sl::Index> const ids{7};
  float error = 0;
  for (int step = 0; step < 30; ++step) {
    float const* const row = lookup.forward({keys, lengths, ids})["users"].data;
    float* const row_gradient = lookup.gradients()["users"].data;
    parts.dense.backward(parts.dense.root(), {}, [&](auto weights, auto gradients) {
      error = -1;
      for (int i = 0; i < 4; ++i) error += row[i] * weights[head][i];
      for (int i = 0; i < 4; ++i) {
        gradients[head][i] = error * row[i];
        row_gradient[i] = error * weights[head][i];
      }
    });
    lookup.backward();
    sl::step(std::tie(adamw, sparse), sl::Clip<sl::L2>{1.0});
  }
  return error;
}

struct OwnTable {
  using Place = sl::Cpu;
  sl::Group<> world;
  sl::RowShard block;
  sl::RowGradientLog<> log{world, block};
  sl::Totals sums{.weight = 1, .loss = 0};  // the gradients are means already

  auto const& group() const { return world; }
  auto shards() const { return std::span{&block.weights, 1}; }
  auto row_shards() const { return std::span{&block, 1}; }
  auto row_gradient(std::size_t /*block*/) { return log.gradient(); }
  auto totals() const { return &sums; }
  auto seed() const { return 0U; }
  bool has_pending_gradients() const { return !log.empty(); }
  void clear_gradients(auto /*stream*/) { log.clear(); }
  void begin_access(auto /*stream*/) {}
  void end_write(auto /*stream*/) {}
  void end_update(auto /*stream*/) {}
  sl::Scope claim(auto /*tables*/, auto const& hook) {
    if (hook) throw sl::UsageError{"this table cannot be updated in backward."};
    return sl::Scope{nullptr};
  }
};

/// Takes one step on two of this rank's rows, and returns the first weight of the second.
float train_own_table(sl::Group<>& world) {
  sl::TensorInfo const items{"items", {10 * world.size(), 2}};
  sl::Index const first = 10 * world.rank();  // each rank holds 10 rows
  std::vector<float> rows(10 * 2, 1);
  OwnTable table{world, {{&items, {{first, 0}, {10, 2}}, {0, 10 * 2}, rows.data()}}};
  sl::SparseOptimizer adagrad{table, sl::rows::Adagrad{}, {.lr = 0.25}};

  std::vector<sl::Index> const ids{first + 3, first, first + 3};
  table.log.add(ids, std::vector<float>{1, 1, 2, 2, 3, 3});  // a row for each id
  sl::step(adagrad, sl::Clip<sl::L2>{1.0});
  return rows[3 * 2];
}

}  // namespace

int main() {
  sl::launch(3, [](sl::Group<>& world) {
    float const error = std::abs(train_jointly(world));
    float const weight = train_own_table(world);
    if (world.rank() == 0) std::printf("error %.2f, and an own weight of %.2f\n", error, weight);
  });
}
