#pragma once

#include <shardlib/embedding/maybe_shard.hpp>
#include <shardlib/embedding/plan_file.hpp>
#include <shardlib/optim/sparse_optimizer.hpp>
#include <shardlib/train/trainer.hpp>

#include <algorithm>
#include <cmath>
#include <vector>

#include "kg/app/options.hpp"
#include "kg/model/ranking.hpp"

namespace kg {

/// Joins the model to shardlib: entities are a sharded table, and relations a fully sharded model.
/// This is all the code that knows either is sharded.
class Learner {
 public:
  /// Collective.
  Learner(sl::Group<> const& world, Options const& options, Graph const& graph)
      : world_{world},
        options_{options},
        graph_{graph},
        relations_{world, describe_relations(), sl::wrap::None{}, {.seed = options.seed}},
        adam_{sl::dense_optimizer(relations_, {.lr = options.relation_lr, .weight_decay = 0})},
        entities_{shard_entities()},
        adagrad_{entities_, {}, {.lr = options.lr}},
        lookup_{entities_},
        scorer_{options.config, options.objective, graph.trained_entities} {}

  /// The number of training samples, in which an inverse edge counts as one of its own.
  [[nodiscard]] Index samples() const { return std::ssize(graph_.train) * directions(); }
  [[nodiscard]] sl::EmbeddingPlan const& plan() const { return entities_.plan(); }
  [[nodiscard]] sl::State weights() { return {relations_, entities_}; }

  /// Collective.
  [[nodiscard]] sl::CacheReport cache_report() { return entities_.cache_report(table_name); }

  /// Collective. Both optimizers take one step, under one clip and one skip.
  std::unique_ptr<sl::Training> trainer(sl::Sampler& sampler, sl::TrainerOptions const& options) {
    std::vector<sl::Optimizer<>*> optimizers{&adagrad_};
    if (adam_) optimizers.push_back(adam_.get());
    sl::Passes const passes{[this](sl::Batch const& batch) { return forward(batch); },
                            [this](sl::Batch const& /*batch*/) { backward(); },
                            [this](sl::Pass pass) { idle(pass); }};
    return std::make_unique<sl::Trainer<>>(relations_, optimizers, sampler, passes, options);
  }

  /// Collective. Ranks both ends of each edge among all entities.
  Metrics evaluate(std::span<Edge const> edges) {
    std::vector<Standing> own;
    with_relations([&](BySide<float const*> relations) {
      auto const fetch = [this](std::span<Index const> ids) { return look_up(ids); };
      own = rank_edges({options_.config, relations, fetch}, graph_, edges, world_.rank(),
                       world_.size());
    });
    std::vector<Standing> all;
    for (auto const& part : world_.host().all_gather_lists("the ranks of edges", own))
      all.insert(all.end(), part.begin(), part.end());
    return Metrics::of(std::move(all));
  }

 private:
  static constexpr char const* table_name = "entities";

  [[nodiscard]] Index directions() const { return options_.config.has_inverses ? 2 : 1; }

  sl::Model<> describe_relations() {
    sl::Model model;
    Index const count = std::ssize(graph_.relations) * directions();
    Index const width = options_.config.width;
    for (Side const side : {source, destination}) {
      if (options_.config.operators[side] == Operator::identity) continue;
      bool const is_matrix = options_.config.operators[side] == Operator::linear;
      double const xavier = std::sqrt(1 / static_cast<double>(width));
      tensors_[side] =
          model.add(side == source ? "relations.source" : "relations.destination",
                    is_matrix ? sl::Shape{count, width, width} : sl::Shape{count, width},
                    sl::init::Normal{0, is_matrix ? xavier : 1});
    }
    return model;
  }

  [[nodiscard]] sl::EmbeddingPlan read_plan() const {
    sl::EmbeddingPlan plan = sl::load_plan(options_.plan);
    bool const has_file =
        std::ranges::count(plan.tables, sl::TableHome::file, &sl::TablePlan::home) > 0;
    if (has_file && options_.table_folder.empty())
      throw sl::UsageError("--plan keeps the entities in a file. Add --table-folder.");
    if (!has_file && !options_.table_folder.empty() && !options_.memory_bytes)
      throw sl::UsageError("--plan keeps the entities in memory. Leave out it or --table-folder.");
    return plan;
  }

  sl::ShardedTables<> shard_entities() {
    Index const batch = options_.micro_batch;
    Index const ids = 2 * batch + options_.objective.random_negatives;
    sl::Table table{.name = table_name,
                    .rows = std::ssize(graph_.entities),
                    .width = options_.config.width,
                    .pooling = sl::Pooling::none,
                    .init = sl::init::Normal{0, options_.init_scale},
                    .constraints = {.shardings = options_.shardings,
                                    .ids_per_bag = {static_cast<double>(ids)},
                                    .min_partition = 32}};
    sl::MaybeShardOptions how{.planner = {.micro_batch = 1,  // all of a pass's ids are one bag
                                          .accumulation = std::max<Index>(
                                              options_.global_batch / (batch * world_.size()), 1),
                                          .memory_bytes = options_.memory_bytes,
                                          .forward = {options_.wire},
                                          .backward = {options_.wire}},
                              .tables = {.seed = options_.seed, .folder = options_.table_folder}};
    world_.host().together("the plan", [&] {
      if (!options_.plan.empty()) how.plan = read_plan();
    });
    if (options_.table_folder.empty() || how.plan) return sl::maybe_shard(world_, {table}, how);
    if (!options_.memory_bytes) {
      // Columns that are split round differently, so the file takes the sharding of memory.
      sl::PlannerOptions ample = how.planner;
      ample.memory_bytes = std::uint64_t{1} << 50;
      table.constraints.shardings = {sl::plan_tables(world_, {table}, ample).tables[0].sharding};
      table.constraints.homes = {sl::TableHome::file};
    }
    table.constraints.cache_rows = options_.cache_rows;
    return sl::maybe_shard(world_, {table}, how);
  }

  float const* look_up(std::span<Index const> ids) {
    std::array const length{std::ssize(ids)};
    return lookup_.forward({.keys = keys_, .lengths = length, .ids = ids})[table_name].data;
  }

  template <class Work>
  void with_relations(Work work) {
    relations_.forward(relations_.root(), {}, [&](auto weights) {
      BySide<float const*> relations{};
      for (Side const side : {source, destination}) {
        if (auto const& tensor = tensors_[side]) relations[side] = weights[*tensor].data();
      }
      work(relations);
    });
  }

  /// The gradients come with the loss, so that no score has to be kept.
  sl::MicroBatch forward(sl::Batch const& batch) {
    edges_.clear();
    for (Index const sample : batch.samples) {
      Edge const edge = graph_.train[sample / directions()];
      edges_.push_back(sample % directions() == 0 ? edge : graph_.inverse_of(edge));
    }
    sl::RandomKey const key = sl::RandomKey{options_.seed, "negatives"}.fork(batch.step);
    float const* const rows = look_up(scorer_.draw(edges_, key, batch.number));
    Parameters<float> gradients{lookup_.gradients()[table_name].data, {}};
    for (Side const side : {source, destination}) {
      relation_gradients_[side].assign(
          std::ssize(graph_.relations) * directions() * options_.config.relation_size(side), 0);
      gradients.relations[side] = relation_gradients_[side].data();
    }
    with_relations([&](auto relations) { loss_ = scorer_.loss({rows, relations}, gradients); });
    return micro_batch();
  }

  [[nodiscard]] sl::MicroBatch micro_batch() const {
    return {static_cast<float>(edges_.size()), &loss_};
  }

  void backward() {
    relations_.backward(relations_.root(), {}, [&](auto /*weights*/, auto gradients) {
      for (Side const side : {source, destination}) {
        if (auto const& tensor = tensors_[side])
          std::ranges::copy(relation_gradients_[side], gradients[*tensor].data());
      }
    });
    entities_.begin_backward_pass(micro_batch(), {});
    lookup_.backward();
  }

  /// Makes the collective calls of a pass, in their order, on a rank that has no data.
  void idle(sl::Pass pass) {
    if (pass == sl::Pass::forward) lookup_.forward({});
    relations_.idle(pass, {});
    if (pass == sl::Pass::forward) return;
    entities_.begin_backward_pass({.weight = 0}, {});
    lookup_.backward();
  }

  sl::Group<> world_;
  Options const& options_;
  Graph const& graph_;
  BySide<std::optional<sl::TensorId>> tensors_;
  sl::FullySharded<> relations_;
  /// Null if both operators are the identity.
  std::unique_ptr<sl::Optimizer<>> adam_;
  sl::ShardedTables<> entities_;
  sl::SparseOptimizer<> adagrad_;
  sl::Lookup<> lookup_;
  std::array<std::string, 1> keys_{table_name};

  Scorer scorer_;
  std::vector<Edge> edges_;
  BySide<std::vector<float>> relation_gradients_;
  float loss_ = 0;
};

}  // namespace kg
