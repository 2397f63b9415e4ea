// Tables and dense tensors that are planned together.

#include <shardlib/checkpoint/export.hpp>
#include <shardlib/optim/sparse_optimizer.hpp>
#include <shardlib/train/maybe_shard.hpp>
#include <shardlib/train/trainer.hpp>

#include "checkpoint/fixtures.hpp"
#include "support/harness.hpp"

namespace test::jointly {
namespace {

sl::Model<> dense_model(Index weights) {
  sl::Model model;
  model.add("head", {weights}, sl::init::Normal{0, 1});
  return model;
}

TEST_CASE("the dense part's room changes the plan, or is named when none fits") {
  once_on_ranks(2, [](Group& world) {
    // Whole, the table takes 2 MB of one rank. Bags of one id make that the cheaper plan.
    sl::Tables const declared{
        {.name = "t",
         .rows = 4000,
         .width = 128,
         .constraints = {.shardings = {sl::TableSharding::table_wise, sl::TableSharding::row_wise},
                         .optimizer = {}}}};
    sl::JointShardOptions options{
        .planner = {.micro_batch = 1, .memory_bytes = 3'000'000, .reservation = 0}};
    auto const sharding_beside = [&](Index weights) {
      auto parts = sl::maybe_shard(world, declared, dense_model(weights), options);
      sl::AdamW const adamw{parts.dense};
      CHECK(parts.tables.weight_bytes() + parts.dense.memory().total() + adamw.state_bytes() <=
            3'000'000);
      return parts.tables.plan().tables[0].sharding;
    };
    // A replicated weight takes 20 bytes: itself, its gradient twice, and two moments.
    CHECK(sharding_beside(64) == sl::TableSharding::table_wise);
    CHECK(sharding_beside(64'000) == sl::TableSharding::row_wise);
    check_throws<sl::OutOfMemoryError>([&] { sharding_beside(128'000); },
                                       {"need 2.05 MB", "dense model of 2.56 MB", "short by"});
    check_throws<sl::OutOfMemoryError>([&] { sharding_beside(256'000); },
                                       {"takes 5.12 MB of each rank's 3 MB", "short by 2.12 MB"});

    options.plan = sl::EmbeddingPlan{2, {{"t", sl::TableSharding::table_wise, {1}}}};
    check_throws<sl::OutOfMemoryError>([&] { sharding_beside(64'000); },
                                       {"rank 1", "dense model of 1.28 MB"});
    options.plan.reset();
    options.dense.strategy = sl::Strategy::full_shard;
    CHECK(sharding_beside(128'000) == sl::TableSharding::row_wise);
  });
}

using Precision = sl::MixedPrecision<sl::bf16>;

/// Trains a looked-up row and a dense vector on each other, and saves them.
void train(sl::ShardedTables<>& tables, sl::FullySharded<Precision>& dense,
           std::filesystem::path const& folder) {
  sl::SparseOptimizer sparse{tables};
  sl::AdamW adamw{dense};
  sl::Lookup lookup{tables};
  std::vector<std::string> const keys{"t"};
  float const* row = nullptr;
  auto const forward = [&](sl::Batch const& batch) {
    std::vector<Index> const length{std::ssize(batch.samples)};
    row = lookup.forward({keys, length, batch.samples})["t"].data;
    return sl::MicroBatch{};
  };
  auto const backward = [&](sl::Batch const& /*batch*/) {
    float* const row_gradient = lookup.gradients()["t"].data;
    dense.backward(dense.root(), {}, [&](auto weights, auto gradients) {
      for (Index i = 0; i < 5; ++i) {
        gradients[{0}][i] = sl::bf16{row[i]};
        row_gradient[i] = weights[{0}][i];
      }
    });
    lookup.backward();
  };
  sl::Sampler sampler{12, {.micro_batch = 2}};
  sl::Trainer trainer{dense, {&adamw, &sparse}, sampler, {forward, backward}};
  trainer.train(2);
  CHECK((trainer.report().updates > 1 && trainer.report().grad_norm > 0));
  sl::export_weights(dense.group(), folder, sl::State{dense, tables, adamw, sparse});
}

TEST_CASE_FIXTURE(ScratchFolder,
                  "parts that are made together train to the bits of those made apart") {
  auto const bytes_in = [&](char const* folder) {
    return content_of(path() / folder / weights_file);
  };
  for (int const ranks : {1, 3}) {
    once_on_ranks(ranks, [&](Group& world) {
      sl::Tables const declared{{"t", 13, 5}};
      auto parts = sl::maybe_shard<Precision>(world, declared, dense_model(5));
      CHECK(parts.dense.shards()[0].part.size() == 5);  // on every rank
      train(parts.tables, parts.dense, path() / "together");

      sl::FullySharded<Precision> dense{world, dense_model(5), sl::wrap::None{}};
      sl::ShardedTables tables = sl::maybe_shard(world, declared, {});
      train(tables, dense, path() / "apart");
    });
    CHECK(bytes_in("together").find("head.exp_avg") != std::string::npos);
    CHECK(bytes_in("together") == bytes_in("apart"));
    for (char const* const folder : {"together", "apart"}) remove_all(path() / folder);
  }
}

}  // namespace
}  // namespace test::jointly
