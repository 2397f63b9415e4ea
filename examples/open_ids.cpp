// A table that takes any 64-bit id, and holds the 100 that were used last.

#include <shardlib/comm/launch.hpp>
#include <shardlib/embedding/maybe_shard.hpp>
#include <shardlib/optim/sparse_optimizer.hpp>

#include <algorithm>
#include <iostream>
#include <string>
#include <vector>

int main() {
  sl::launch(2, [](sl::Group<>& world) {
    sl::Tables const described{{.name = "users", .rows = 100, .width = 8, .open_ids = true}};
    sl::ShardedTables tables = sl::maybe_shard(world, described, {.planner = {.micro_batch = 1}});
    sl::SparseOptimizer adagrad{tables};
    sl::Lookup training{tables};
    sl::Lookup evaluation{tables, {.evaluation = true}};

    std::vector<std::string> const keys{"users"};
    std::vector<sl::Index> const lengths{2};
    for (sl::Index step = 0; step < 60; ++step) {
      std::vector<sl::Index> const ids{-7, (step << 40) + world.rank()};  // one regular, one new
      training.forward({keys, lengths, ids});
      std::ranges::fill(training.gradients().pooled(), 1.0F);
      training.backward();
      sl::step(adagrad, sl::Clip<sl::L2>{1.0});
    }

    std::vector<sl::Index> const gone{0, 1};  // the first step's, so their rows were given away
    float const zero = evaluation.forward({keys, lengths, gone})["users"][0][0];
    sl::IdCounts const counts = tables.id_counts("users");  // 121 admissions, and 21 evictions

    if (world.rank() != 0) return;
    std::cout << counts.hits << " hits, " << counts.admissions << " admissions, "
              << counts.evictions << " evictions, and an unknown id gives " << zero << '\n';
  });
}
