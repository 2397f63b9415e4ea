// Tables on two ranks, with a global batch of 4,096. peers/recommender.py has the same workloads.

#include <shardlib/embedding/maybe_shard.hpp>
#include <shardlib/optim/sparse_optimizer.hpp>

#include <cmath>
#include <random>
#include <set>

#include "two_ranks.hpp"

namespace {

using sl::Index;

constexpr Index million = 1'000'000;
constexpr Index samples = 2048;  // of one rank
constexpr int iterations = 21;
constexpr int warmups = 3;

/// A table, and the bags that look it up. Their lengths are uniform between the two bounds.
struct TableUse {
  Index rows;
  Index width;
  Index shortest_bag;
  Index longest_bag;
  /// The k-th most frequent id has a share that goes as k to the minus this. Zero is uniform.
  double exponent = 0;
  /// Unless it is 0, the table has open ids, and holds so many of the `rows` that are drawn from.
  Index open_rows = 0;
};

std::vector<TableUse> uniform_tables(std::size_t count, Index rows) {
  return {count, TableUse{rows, 64, 20, 20}};
}

std::vector<TableUse> power_law_tables() {
  constexpr double zipf = 1.05;
  return {{4 * million, 64, 1, 79, zipf}, {2 * million, 128, 1, 39, zipf},
          {million, 32, 1, 119, zipf},    {500'000, 64, 1, 39, zipf},
          {100'000, 128, 1, 19, zipf},    {20'000, 32, 1, 9, zipf},
          {1000, 16, 1, 3, zipf},         {50, 16, 1, 1, zipf}};
}

/// Each table holds one in so many of its ids, and at least all those of a batch.
std::vector<TableUse> opened(std::vector<TableUse> uses, Index one_in) {
  for (TableUse& use : uses)
    use.open_rows = std::min(use.rows, std::max(use.rows / one_in, samples * use.longest_bag));
  return uses;
}

sl::Tables describe(std::span<TableUse const> uses) {
  sl::Tables tables;
  for (int i = 0; TableUse const& use : uses) {
    double const mean_bag = static_cast<double>(use.shortest_bag + use.longest_bag) / 2;
    tables.add({.name = 't' + std::to_string(i++),
                .rows = use.open_rows > 0 ? use.open_rows : use.rows,
                .width = use.width,
                .constraints = {.ids_per_bag = {mean_bag}},
                .open_ids = use.open_rows > 0});
  }
  return tables;
}

/// The planner's plan. With `is_cached`, each block then moves to a file behind a tenth of its
/// rows.
sl::MaybeShardOptions options_for(sl::Group<> const& world, sl::Tables const& tables,
                                  bool is_cached) {
  sl::EmbeddingPlan plan = sl::plan_tables(world, tables, {.micro_batch = samples});
  for (std::size_t t = 0; is_cached && t < plan.tables.size(); ++t) {
    sl::TablePlan& table = plan.tables[t];
    table.home = sl::TableHome::file;
    table.cache_rows = sl::detail::layout_of(tables.all()[t], table, plan.ranks).block_rows / 10;
  }
  return {.plan = plan, .tables = {.folder = "."}};
}

class IdSource {
 public:
  explicit IdSource(TableUse const& use) : use_{use} {
    if (use.exponent == 0) return;
    std::vector<double> shares(static_cast<std::size_t>(use.rows));
    for (double k = 1; double& share : shares) share = std::pow(k++, -use.exponent);
    popularity_ = {shares.begin(), shares.end()};
  }

  Index length(std::mt19937_64& random) const {
    return std::uniform_int_distribution{use_.shortest_bag, use_.longest_bag}(random);
  }

  Index id(std::mt19937_64& random) {
    if (use_.exponent == 0) return std::uniform_int_distribution<Index>{0, use_.rows - 1}(random);
    // A prime multiplier permutes the rows, so that the frequent ones are not neighbours.
    return popularity_(random) * 2'654'435'761 % use_.rows;
  }

 private:
  TableUse use_;
  std::discrete_distribution<Index> popularity_;
};

class Workload {
 public:
  Workload(sl::Group<> const& world, std::span<TableUse const> uses, bool is_cached = false)
      : tables{sl::maybe_shard(world, describe(uses),
                               options_for(world, describe(uses), is_cached))},
        lookup{tables},
        sources_(uses.begin(), uses.end()),
        random_(world.rank()) {
    for (auto const& feature : tables.tables().features()) keys_.push_back(feature.name);
    std::normal_distribution<float> normal;
    for (TableUse const& use : uses)
      std::generate_n(back_inserter(gradients_), samples * use.width,
                      [&] { return normal(random_); });
  }

  /// New ids every time, so that caches hold only the rows that are used often.
  void draw() {
    lengths_.clear();
    ids_.clear();
    for (IdSource& source : sources_) {
      for (Index sample = 0; sample < samples; ++sample) {
        Index const length = lengths_.emplace_back(source.length(random_));
        std::generate_n(back_inserter(ids_), length, [&] { return source.id(random_); });
      }
    }
  }

  [[nodiscard]] sl::KeyedJagged batch() const { return {keys_, lengths_, ids_}; }

  /// Each step measures the norm, would skip if that were not finite, and clips.
  template <class Rule>
  void time_steps(benchmark::State& state, bench::Ranks const& ranks, int untimed = warmups) {
    constexpr double max_norm = 1;
    sl::SparseOptimizer optimizer{tables, Rule{}};
    sl::StepReport report{};
    auto const step = [&] {
      lookup.forward(batch());
      std::ranges::copy(gradients_, lookup.gradients().pooled().begin());
      lookup.backward();
      report = sl::step(optimizer, sl::Clip<sl::L2>{max_norm}).read();
    };
    bench::time_together(state, ranks, untimed, step, [&] { draw(); });
    if (report.updates != untimed + iterations) state.SkipWithError("a step did not update");
    if (report.grad_norm <= max_norm) state.SkipWithError("the last step did not clip");
    state.counters["scratch_mib"] =
        ranks.largest(static_cast<double>(lookup.bytes() + tables.gradient_bytes()) / (1 << 20));
    if (sl::Table const& first = tables.tables().all().front(); first.open_ids) {
      sl::IdCounts const counts = tables.id_counts(first.name);
      state.counters["hits"] = static_cast<double>(counts.hits);
      state.counters["admissions"] = static_cast<double>(counts.admissions);
      state.counters["evictions"] = static_cast<double>(counts.evictions);
    }
    state.counters["ids"] = static_cast<double>(ids_.size());
    state.counters["distinct_ids"] = static_cast<double>(std::set(ids_.begin(), ids_.end()).size());
  }

  sl::ShardedTables<> tables;
  sl::Lookup<> lookup;

 private:
  std::vector<IdSource> sources_;
  std::vector<std::string> keys_;
  std::vector<Index> lengths_;
  std::vector<Index> ids_;
  std::vector<float> gradients_;
  std::mt19937_64 random_;
};

/// Times some of a lookup's three phases, after running those before them.
void add_phases(char const* name, sl::Range phases, sl::Group<>& world, bench::Ranks const& ranks) {
  bench::add(name, iterations, [&, phases](benchmark::State& state) {
    Workload work{world, uniform_tables(8, million)};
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
void add_steps(char const* name, std::vector<TableUse> const& uses, sl::Group<>& world,
               bench::Ranks const& ranks) {
  bench::add(name, iterations, [&, uses](benchmark::State& state) {
    Workload{world, uses}.time_steps<Rule>(state, ranks);
  });
}

/// The power-law tables with a share of their rows. Caches are full long before the timing starts,
/// so that every miss also sends a row home.
void add_filled_steps(char const* name, double share, bool is_cached, sl::Group<>& world,
                      bench::Ranks const& ranks) {
  bench::add(name, iterations, [&, share, is_cached](benchmark::State& state) {
    constexpr int steps_to_fill = 60;
    std::vector uses = power_law_tables();
    Index rows = 0;
    for (TableUse& use : uses)
      rows += use.rows = std::llround(static_cast<double>(use.rows) * share);
    Workload work{world, uses, is_cached};
    work.time_steps<sl::rows::RowwiseAdagrad>(state, ranks, steps_to_fill);
    sl::CacheReport all;
    for (sl::Table const& table : work.tables.tables().all())
      all += work.tables.cache_report(table.name);
    state.counters["hit_rate"] = all.hit_rate();
    state.counters["cached_share"] = static_cast<double>(all.rows) / static_cast<double>(rows);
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
    add_steps<sl::rows::Adagrad>("adagrad_step", uniform_tables(8, million), world, ranks);
    add_steps<sl::rows::RowwiseAdagrad>("rowwise_step", uniform_tables(8, million), world, ranks);
    add_steps<sl::rows::RowwiseAdagrad>("power_law_step", power_law_tables(), world, ranks);
    add_steps<sl::rows::RowwiseAdagrad>("open_ids_step", opened(power_law_tables(), 20), world,
                                        ranks);
    add_filled_steps("cached_step", 1, true, world, ranks);
    // Linux writes files back all the time once they fill a tenth of its memory. These fill less.
    add_filled_steps("half_step", 0.5, false, world, ranks);
    add_filled_steps("cached_half_step", 0.5, true, world, ranks);
    // Eight tables of ten times the rows would take 20 GB.
    add_steps<sl::rows::RowwiseAdagrad>("rows", uniform_tables(2, million), world, ranks);
    add_steps<sl::rows::RowwiseAdagrad>("ten_times_the_rows", uniform_tables(2, 10 * million),
                                        world, ranks);
    bench::add("planner", 3, [&](benchmark::State& state) { time_planner(state, ranks); });
  });
}
