#pragma once

#include <shardlib/comm/trace.hpp>
#include <shardlib/train/config.hpp>
#include <shardlib/train/trainer.hpp>

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>

#include "gpt/engine/batch.hpp"
#include "gpt/model/config.hpp"
#include "gpt/model/tensors.hpp"

namespace gpt {

/// Every rank gives the same options.
struct LearnerOptions {
  Config config{};
  /// A folder of weights, which the caller loads. If it is empty, they are drawn from the seed.
  std::filesystem::path init{};
  std::uint64_t seed = 0;
  /// The largest micro-batch.
  Index samples = 1;
  Index positions = 256;
  sl::ShardingConfig sharding{.wrap = sl::WrapKind::by_kind,
                              .block_classes = {Tensors::block_kind}};
  /// For each CPU rank.
  int threads = 1;
  bool uses_muon = false;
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

/// One rank's share of a GPT-2, whatever the device and the dtypes.
class Learner {
 public:
  virtual ~Learner() = default;

  /// Collective. A trainer of this model, whose passes should call the next two.
  virtual std::unique_ptr<sl::Training> trainer(sl::Sampler& sampler, sl::Passes const& passes,
                                                sl::TrainerOptions const& options) = 0;
  virtual sl::MicroBatch forward(Batch const& batch, float dropout) = 0;
  virtual void backward(float const* loss_scale) = 0;

  /// Collective. Within the scope, any rank can `predict` alone.
  virtual sl::Scope keep_gathered() = 0;
  /// The first `logits.size()` logits of the token that follows `position` in the first sample.
  virtual void predict(Batch const& batch, Index position, std::span<float> logits) = 0;

  /// For loading and exporting.
  virtual sl::State weights() = 0;
  /// Once there is a trainer.
  [[nodiscard]] virtual Footprint footprint() const = 0;
  /// Collective.
  virtual std::unique_ptr<sl::Trace> trace(std::filesystem::path const& file) = 0;
};

}  // namespace gpt
