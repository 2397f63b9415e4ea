#pragma once

#include <shardlib/checkpoint/state.hpp>
#include <shardlib/fsdp/options.hpp>
#include <shardlib/optim/report.hpp>

#include <filesystem>
#include <span>

#include "gpt/engine/batch.hpp"
#include "gpt/model/config.hpp"
#include "gpt/model/folder.hpp"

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

  sl::Strategy strategy = sl::Strategy::full_shard;
  bool copying_gather = false;
  sl::DType param_dtype = sl::DType::float32;
  sl::DType reduce_dtype = sl::DType::float32;
  /// For each CPU rank.
  int threads = 1;

  double lr = 1e-3;
  /// The rate rises for `warmup_steps`, then falls to a fraction of `lr` at `total_steps`. The
  /// defaults make it constant.
  Index warmup_steps = 0;
  Index total_steps = 1;
  double final_lr_fraction = 1;
  double weight_decay = 0.1;
  /// Zero turns clipping off.
  double clip = 1;
  float dropout = 0;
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

/// One rank's share of a GPT-2 and its optimizer, whatever the device and the dtypes.
///
/// All calls but `footprint` are collective. A rank with nothing to do passes an empty batch.
class Learner {
 public:
  virtual ~Learner() = default;

  /// Runs the forward and backward passes, and adds the gradients to the step's.
  virtual void accumulate(Batch const& batch) = 0;

  /// Clips, updates, and clears the gradients.
  virtual sl::StepReport step() = 0;

  /// The batch's mean loss, without dropout.
  virtual float evaluate(Batch const& batch) = 0;

  /// The first `logits.size()` logits of the token that follows `position` in the first sample.
  virtual void predict(Batch const& batch, Index position, std::span<float> logits) = 0;

  /// For loading, saving and exporting. Neither call is collective.
  virtual sl::State weights() = 0;
  virtual sl::State optimizer() = 0;

  [[nodiscard]] virtual Footprint footprint() const = 0;
};

}  // namespace gpt
