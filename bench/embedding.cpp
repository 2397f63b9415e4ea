// Tables of 1M x 64 on two ranks, with a global batch of 4,096 and 20 uniform ids in each bag.

#include <shardlib/embedding/maybe_shard.hpp>
#include <shardlib/optim/sparse_optimizer.hpp>

#include <random>

#include "two_ranks.hpp"

namespace {

using sl::Index;

constexpr Index million = 1'000'000;
constexpr Index width = 64;
constexpr Index samples = 2048;  // of one rank
constexpr Index ids_per_bag = 20;
constexpr int iterations = 21;
constexpr int warmups = 3;

sl::Tables describe(int count, Index rows) {
  sl::Tables tables;
  for (int i = 0; i < count; ++i) {
    tables.add({.name = 't' + std::to_string(i),
                .rows = rows,
                .width = width,
                .constraints = {.ids_per_bag = {ids_per_bag}}});
  }
  return tables;
}

class Workload {
 public:
  Workload(sl::Group<> const& world, int count, Index rows)
      : tables{sl::maybe_shard(world, describe(count, rows),
                               {.planner = {.micro_batch = samples}})},
        lookup{tables},
        lengths_(count * samples, ids_per_bag),
        ids_(lengths_.size() * ids_per_bag),
        random_(world.rank()),
        id_{0, rows - 1} {
    for (auto const& feature : tables.tables().features()) keys_.push_back(feature.name);
  }

  /// New ids every time, so that caches do not hold their rows.
  void draw() {
    std::ranges::generate(ids_, [&] { return id_(random_); });
  }

  [[nodiscard]] sl::KeyedJagged batch() const { return {keys_, lengths_, ids_}; }

  /// The loss is the sum of the output.
  template <class Rule>
  void time_steps(benchmark::State& state, bench::Ranks const& ranks) {
    sl::SparseOptimizer optimizer{tables, Rule{}};
    sl::StepReport report{};
    auto const step = [&] {
      lookup.forward(batch());
      std::ranges::fill(lookup.gradients().pooled(), 1.0F);
      lookup.backward();
      report = sl::step(optimizer, sl::NoClip{}).read();
    };
    bench::time_together(state, ranks, warmups, step, [&] { draw(); });
    if (report.updates != warmups + iterations) state.SkipWithError("a step did not update");
    state.counters["scratch_mib"] =
        ranks.largest(static_cast<double>(lookup.bytes() + tables.gradient_bytes()) / (1 << 20));
  }

  sl::ShardedTables<> tables;
  sl::Lookup<> lookup;

 private:
  std::vector<std::string> keys_;
  std::vector<Index> lengths_;
  std::vector<Index> ids_;
  std::mt19937_64 random_;
  std::uniform_int_distribution<Index> id_;
};

/// Times some of a lookup's three phases, after running those before them.
void add_phases(char const* name, sl::Range phases, sl::Group<>& world, bench::Ranks const& ranks) {
  bench::add(name, iterations, [&, phases](benchmark::State& state) {
    Workload work{world, 8, million};
    auto const run = [&](Index first, Index end) {
      if (first <= 0 && end > 0) work.lookup.send_ids(work.batch());
      if (first <= 1 && end > 1) work.lookup.look_up();
      if (first <= 2 && end > 2) work.lookup.return_rows();
    };
    auto const prepare = [&] {
      work.draw();
      run(0, phases.begin);
    };
    bench::time_together(state, ranks, warmups, [&] { run(phases.begin, phases.end); }, prepare);
  });
}

template <class Rule>
void add_steps(char const* name, int count, Index rows, sl::Group<>& world,
               bench::Ranks const& ranks) {
  bench::add(name, iterations, [&, count, rows](benchmark::State& state) {
    Workload{world, count, rows}.time_steps<Rule>(state, ranks);
  });
}

void time_planner(benchmark::State& state, bench::Ranks const& ranks) {
  sl::Tables tables;
  for (Index i = 0; i < 1000; ++i) {
    tables.add({.name = 't' + std::to_string(i),
                .rows = 1000 + i * i * 20,
                .width = Index{32} << i % 5,
                .constraints = {.ids_per_bag = {static_cast<double>(1 + i % 37)}}});
  }
  sl::EmbeddingPlan plan;
  bench::time_together(state, ranks, 0, [&] {
    plan = sl::plan_tables(tables, {.ranks = 1024, .ranks_per_host = 8, .on_gpu = true});
  });
  if (plan.tables.size() != 1000) state.SkipWithError("a table was not placed");
}

}  // namespace

int main(int argc, char** argv) {
  return bench::run_on_two_ranks(argc, argv, [](sl::Group<>& world, bench::Ranks const& ranks) {
    add_phases("send_ids", {0, 1}, world, ranks);
    add_phases("lookup", {1, 2}, world, ranks);
    add_phases("return_rows", {2, 3}, world, ranks);
    add_phases("forward", {0, 3}, world, ranks);
    add_steps<sl::rows::Adagrad>("adagrad_step", 8, million, world, ranks);
    add_steps<sl::rows::RowwiseAdagrad>("rowwise_step", 8, million, world, ranks);
    // Eight tables of ten times the rows would take 20 GB.
    add_steps<sl::rows::RowwiseAdagrad>("rows", 2, million, world, ranks);
    add_steps<sl::rows::RowwiseAdagrad>("ten_times_the_rows", 2, 10 * million, world, ranks);
    bench::add("planner", 3, [&](benchmark::State& state) { time_planner(state, ranks); });
  });
}
