#pragma once

#include <shardlib/comm/trace.hpp>
#include <shardlib/train/config.hpp>
#include <shardlib/train/trainer.hpp>

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string>

#include "lm/engine/batch.hpp"
#include "lm/model/schedule.hpp"
#include "lm/model/sizes.hpp"

namespace lm {

/// Every rank gives the same options.
struct LearnerOptions {
  /// A folder of weights, which the caller loads. If it is empty, they are drawn from the seed.
  std::filesystem::path init{};
  std::uint64_t seed = 0;
  /// The largest micro-batch.
  Index samples = 1;
  Index positions = 256;
  sl::ShardingConfig sharding{.wrap = sl::WrapKind::by_kind, .block_classes = {block_kind}};
  /// For each CPU rank.
  int threads = 1;
  bool uses_muon = false;
  /// How many ranks work on each micro-batch together.
  int tensor_ranks = 1;
  bool sequence_parallel = false;
  /// How many ranks share out the layers.
  int pipeline_ranks = 1;
  Schedule schedule = Schedule::one_f_one_b;
  /// The stages on each of them, if the schedule is interleaved.
  int pipeline_chunks = 2;
  /// How many of the data ranks share out the experts.
  int expert_ranks = 1;
  /// As in `PassShape`.
  double expert_capacity = 0;
  /// How many grains the model is cut into, or 0.
  int grains = 0;

  void require_mesh_of(int ranks) const;
  /// How many of these ranks take micro-batches of their own.
  [[nodiscard]] int data_ranks(int ranks) const { return ranks / pipeline_ranks / tensor_ranks; }
  /// Those that the pipeline asks for.
  [[nodiscard]] int stages() const;
};

/// In bytes, on one rank.
struct Footprint {
  /// Weights, gradients and optimizer state.
  std::size_t state;
  /// Where whole units are gathered and their gradients written.
  std::size_t buffers;
  std::size_t activations;
  /// The sum of the three on a rank that shards nothing.
  std::size_t unsharded;
};

/// One rank's share of a model, whatever the family, the device and the dtypes.
class Learner {
 public:
  virtual ~Learner() = default;

  /// Collective, and called once. A trainer of this model, whose passes should call the next two.
  virtual std::unique_ptr<sl::Training> trainer(sl::Sampler& sampler, sl::Passes passes,
                                                sl::TrainerOptions options) = 0;
  /// Each runs the stage that the trainer's batch names.
  virtual sl::MicroBatch forward(Batch const& batch, float dropout, sl::StageWork const& work) = 0;
  virtual void backward(float const* loss_scale, sl::StageWork const& work) = 0;
  /// Empty, unless a pass has gone past `expert_capacity`. Every rank's results are then void.
  [[nodiscard]] virtual std::string overflow() const = 0;

  /// Collective. Within the scope, the ranks that `predicts` can call `next_token` without the
  /// rest.
  virtual sl::Scope keep_gathered() = 0;
  /// Whether this rank is among the first that have the whole model between them. Rank 0 is.
  [[nodiscard]] virtual bool predicts() const = 0;
  /// What `draw` makes of the first `choices` logits that follow `position` in the first sample.
  /// Ranks that only lend their experts get 0.
  virtual Token next_token(Batch const& batch, Index position, Index choices,
                           sl::Callback<Token(std::span<float>)> draw) = 0;

  /// As the engine holds them.
  virtual sl::State weights() = 0;
  /// Once there is a trainer.
  [[nodiscard]] virtual Footprint footprint() const = 0;
  /// Collective.
  virtual std::unique_ptr<sl::Trace> trace(std::filesystem::path const& file) = 0;
};

}  // namespace lm
