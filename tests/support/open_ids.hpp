#pragma once

#include <shardlib/embedding/open/id_map.hpp>

#include <cmath>
#include <filesystem>
#include <limits>
#include <map>
#include <random>
#include <set>

#include "support/bags.hpp"

// Tables with open ids, beside a plain model of their rule.

namespace test::open_ids {

using Floats = std::vector<float>;
using Ids = std::vector<Index>;
using Lookup = sl::Lookup<Place>;

inline constexpr Index width = 3;

/// The rule, for one table under row-wise Adagrad with a rate of 1.
struct PlainModel {
  struct Row {
    Index last_use = 0;
    std::array<double, width> weights{};
    double sum = 0;
  };

  Index limit;
  std::map<Index, Row> rows{};
  sl::IdCounts counts{};
  Index now = 0;

  void admit(Ids const& ids) {
    ++now;
    for (Index const id : std::set(ids.begin(), ids.end())) {
      auto const [row, is_new] = rows.try_emplace(id);
      row->second.last_use = now;
      ++(is_new ? counts.admissions : counts.hits);
      std::uint64_t const seed = sl::RandomKey{0, "t"}.bits(id);
      for (Index j = 0; is_new && j < width; ++j)
        row->second.weights[j] = double(sl::detail::mix(seed, std::uint64_t(j))) * 0x1p-64;
    }
    std::map<std::pair<Index, std::uint64_t>, Index> by_age;
    for (auto const& [id, row] : rows) by_age[{row.last_use, sl::detail::order_key(id)}] = id;
    for (auto oldest = by_age.begin(); std::ssize(rows) > limit; ++counts.evictions)
      rows.erase(oldest++->second);
    counts.held = std::ssize(rows);
  }

  /// Each use gives column j the gradient j + 1.
  void step(Ids const& ids) {
    std::map<Index, double> shares;
    for (Index const id : ids) shares[id] += 1 / double(ids.size());
    for (auto const& [id, share] : shares) {
      Row& row = rows.at(id);
      row.sum += share * share * (1 + 4 + 9) / width;
      for (Index j = 0; j < width; ++j)
        row.weights[j] -= share * double(j + 1) / (std::sqrt(row.sum) + 1e-8);
    }
  }

  void check(Ids const& ids, Floats const& found) const {
    double worst = found.size() == ids.size() * width ? 0 : 1;
    for (std::size_t i = 0; worst < 1 && i < found.size(); ++i) {
      auto const row = rows.find(ids[i / width]);
      double const error = found[i] - (row == rows.end() ? 0 : row->second.weights[i % width]);
      worst = std::abs(error) < 1e-4 ? worst : 1;
    }
    CHECK(worst == 0);
  }
};

/// Ids of any size, from a pool of about twice the rows, in batches of up to half of them.
inline Ids batch_of(int step, Index rows) {
  std::mt19937_64 random{std::uint64_t(step)};
  Ids ids(1 + random() % std::uint64_t(rows / 2));
  for (Index& id : ids) {
    std::uint64_t const drawn = random() % std::uint64_t(2 * rows);
    id = drawn == 1   ? -1
         : drawn == 2 ? std::numeric_limits<Index>::min()
                      : Index(drawn * 0x9e3779b97f4a7c15U);
  }
  return ids;
}

inline Ids ids_from(Index first, Index count) {
  Ids ids;
  while (std::ssize(ids) < count) ids.push_back(first++);
  return ids;
}

struct RunOptions {
  Index rows;
  sl::TableSharding sharding = sl::TableSharding::row_wise;
  sl::DType dtype = sl::DType::float32;
  bool is_open = true;
  /// If it is set, "t" has a home beyond memory.
  std::filesystem::path folder{};
};

/// The table "t", after a plain one and a wider open one that get the same ids.
struct Run {
  static ShardedTables make(Group const& world, RunOptions const& options) {
    sl::Tables const declared{
        {.name = "plain", .rows = 5, .width = 2},
        {.name = "wide", .rows = options.rows + 3, .width = 8, .open_ids = true},
        {.name = "t",
         .rows = options.rows,
         .width = width,
         .dtype = options.dtype,
         .pooling = sl::Pooling::none,
         .init = sl::init::Uniform{},
         .open_ids = options.is_open}};
    sl::EmbeddingPlan plan = plan_with(declared, options.sharding, world.size());
    if (!options.folder.empty()) {
      bool const on_gpu = Place::memory == sl::Memory::device;
      plan.tables[2].home = on_gpu ? sl::TableHome::host : sl::TableHome::file;
      plan.tables[2].cache_rows = 4;
    }
    return {world, declared, plan, {.gives_sums = true, .folder = options.folder}};
  }

  Run(Group const& group, RunOptions const& options)
      : world{group}, tables{make(group, options)}, model{options.rows} {}

  [[nodiscard]] Ids own(Ids const& all) const {
    Ids ids;
    for (auto i = std::size_t(world.rank()); i < all.size(); i += std::size_t(world.size()))
      ids.push_back(all[i]);
    return ids;
  }

  void send(Lookup& to, Ids const& all) const {
    Ids const ids = own(all);
    Bags bags{{"plain", "wide", "t"}, {0, std::ssize(ids), std::ssize(ids)}, ids};
    bags.ids.insert(bags.ids.end(), ids.begin(), ids.end());
    to.send_ids(bags);
  }

  Floats read(Lookup& from) const {
    from.look_up();
    return download(world, from.return_rows(world.stream())["t"]);
  }

  void backward(Lookup& from, Ids const& all) {
    Floats gradient(own(all).size() * width);
    for (std::size_t i = 0; i < gradient.size(); ++i) gradient[i] = float(i % width + 1);
    tables.begin_backward_pass({float(own(all).size())}, world.stream());
    upload(world, from.gradients(world.stream())["t"], gradient);
    from.backward(world.stream());
  }

  void admit(Lookup& to, Ids const& all) {
    send(to, all);
    model.admit(all);
  }

  /// Takes a batch that has been sent through its step.
  void finish(Lookup& from, Ids const& all) {
    model.check(own(all), read(from));
    backward(from, all);
    sl::step(adagrad, sl::NoClip{}, world.stream());
    model.step(all);
  }

  void train(Ids const& all) {
    admit(lookup, all);
    finish(lookup, all);
  }

  /// Checks the row of every id that the model has, and of some others.
  void check_all() {
    Ids ids = ids_from(1'000'000, 2);
    model.counts.misses += 2;
    for (auto const& [id, row] : model.rows) ids.push_back(id);
    send(evaluation, ids);
    model.check(own(ids), read(evaluation));
    CHECK(tables.id_counts("t") == model.counts);
  }

  Group world;
  ShardedTables tables;
  sl::SparseOptimizer<sl::rows::RowwiseAdagrad, Place> adagrad{tables, {}, {.lr = 1}};
  Lookup lookup{tables};
  Lookup other{tables};
  Lookup evaluation{tables, {.evaluation = true}};
  PlainModel model;
};

}  // namespace test::open_ids
