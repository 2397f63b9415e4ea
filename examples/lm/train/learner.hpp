#pragma once

#include <shardlib/comm/trace.hpp>
#include <shardlib/train/config.hpp>
#include <shardlib/train/trainer.hpp>

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>

#include "lm/engine/batch.hpp"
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

  void require_mesh_of(int ranks) const {
    if (ranks % tensor_ranks == 0) return;
    throw sl::UsageError("--tensor ", tensor_ranks,
                         " does not divide the number of ranks, which is ", ranks,
                         ". Make --ranks, or the launcher's, a multiple of it.");
  }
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

  /// Collective. A trainer of this model, whose passes should call the next two.
  virtual std::unique_ptr<sl::Training> trainer(sl::Sampler& sampler, sl::Passes const& passes,
                                                sl::TrainerOptions const& options) = 0;
  virtual sl::MicroBatch forward(Batch const& batch, float dropout) = 0;
  virtual void backward(float const* loss_scale) = 0;

  /// Collective. Within the scope, the ranks of any one place on the data axis can `predict` alone.
  virtual sl::Scope keep_gathered() = 0;
  /// The first `logits.size()` logits of the token that follows `position` in the first sample.
  virtual void predict(Batch const& batch, Index position, std::span<float> logits) = 0;

  /// As the engine holds them.
  virtual sl::State weights() = 0;
  /// Once there is a trainer.
  [[nodiscard]] virtual Footprint footprint() const = 0;
  /// Collective.
  virtual std::unique_ptr<sl::Trace> trace(std::filesystem::path const& file) = 0;
};

}  // namespace lm
