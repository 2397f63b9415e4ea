// Trains a table that need not fit in memory, and goes on from its last checkpoint if there is one.

#include <shardlib/checkpoint/load.hpp>
#include <shardlib/checkpoint/run_folder.hpp>
#include <shardlib/comm/connect.hpp>
#include <shardlib/embedding/maybe_shard.hpp>
#include <shardlib/optim/sparse_optimizer.hpp>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <filesystem>
#include <string>
#include <vector>

namespace {

constexpr sl::Index samples = 1024;
constexpr sl::Index ids_per_bag = 4;

/// Bags in which the share of the k-th most frequent id goes as 1 / k.
class Batches {
 public:
  Batches(sl::Index rows, int rank) : rows_{rows}, key_{static_cast<std::uint64_t>(rank), "ids"} {}

  sl::KeyedJagged at(sl::Index step) {
    for (sl::Index i = 0; sl::Index & id : ids_) {
      double const k = std::pow(static_cast<double>(rows_), key_.fork(step).uniform(i++));
      id = static_cast<sl::Index>(k) * 1'000'003 % rows_;  // so that they are not neighbours
    }
    return {keys_, lengths_, ids_};
  }

 private:
  sl::Index rows_;
  sl::RandomKey key_;
  std::vector<std::string> keys_{"items"};
  std::vector<sl::Index> lengths_ = std::vector(samples, ids_per_bag);
  std::vector<sl::Index> ids_ = std::vector<sl::Index>(samples * ids_per_bag);
};

/// Pulls every output towards 1.
void engine_backward(sl::TensorView<float const> output, sl::TensorView<float> gradient) {
  std::ranges::transform(output, gradient.begin(), [](float value) { return value - 1; });
}

void train(sl::Group<>& world, std::filesystem::path const& folder, sl::Index rows,
           sl::Index steps) {
  sl::Tables const described{
      {.name = "items", .rows = rows, .width = 64, .constraints = {.ids_per_bag = {ids_per_bag}}}};
  sl::ShardedTables tables = sl::maybe_shard(
      world, described, {.planner = {.micro_batch = samples}, .tables = {.folder = folder}});
  sl::SparseOptimizer adagrad{tables};
  if (world.rank() == 0) std::fputs(to_string(tables.plan()).c_str(), stdout);

  sl::RunFolder saves{world, folder, {.last = 1}};
  sl::Index const first = saves.newest().value_or(0);
  if (first > 0) sl::load(world, saves.path_of(first), {tables, adagrad});
  if (first >= steps) return;
  Batches batches{rows, world.rank()};
  double norm = 0;
  auto const start = std::chrono::steady_clock::now();

  sl::Lookup<> lookups[2]{sl::Lookup{tables}, sl::Lookup{tables}};
  lookups[first % 2].send_ids(batches.at(first));
  for (sl::Index step = first; step < steps; ++step) {
    sl::Lookup<>& lookup = lookups[step % 2];
    lookup.look_up();
    auto const output = lookup.return_rows();
    lookups[1 - step % 2].send_ids(batches.at(step + 1));  // its rows come while the engine works
    engine_backward(output.pooled(), lookup.gradients().pooled());
    lookup.backward();
    norm = sl::step(adagrad, sl::Clip<sl::L2>{1.0}).read().grad_norm;
  }

  std::chrono::duration<double, std::milli> const time = std::chrono::steady_clock::now() - start;
  saves.save(steps, {tables, adagrad});
  sl::CacheReport const cache = tables.cache_report("items");
  if (world.rank() != 0) return;
  std::printf("%.1f ms a step, with a hit rate of %.3f\nthe last norm is %.17g\n",
              time.count() / static_cast<double>(steps - first), cache.hit_rate(), norm);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4) {
    std::fputs("usage: large_tables FOLDER ROWS STEPS\n", stderr);
    return 2;
  }
  sl::connect({}, [&](sl::Group<>& world) {
    train(world, argv[1], std::stoll(argv[2]), std::stoll(argv[3]));
  });
} catch (std::exception const& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
