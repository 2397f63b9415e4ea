#pragma once

#include <shardlib/fsdp/options.hpp>
#include <shardlib/optim/clip_policy.hpp>
#include <shardlib/optim/ema.hpp>
#include <shardlib/optim/loss_scaler.hpp>
#include <shardlib/optim/schedule.hpp>
#include <shardlib/train/stop_signals.hpp>

#include <functional>
#include <optional>
#include <span>

namespace shardlib {

/// The micro-batch that a pass is to work on. It is never empty.
struct Batch {
  /// Numbers in the data set, valid until the next micro-batch.
  std::span<Index const> samples{};
  /// The steps before this one.
  Index step = 0;
  /// Its place among the step's micro-batches. Key dropout by this and `step`.
  Index number = 0;
  /// If set, in the placement's memory: backward multiplies the gradient of the loss by it.
  float const* loss_scale = nullptr;
};

/// Runs the model's units on a batch, and gives its weight and its unscaled loss. With a weight of
/// 0, no backward follows. Past the end of data of unknown length, call `idle` and give a weight of
/// 0.
using Forward = std::function<MicroBatch(Batch const&)>;

/// The user's maths, queued on the trainer's stream.
struct Passes {
  /// Required. The loss that it points to must stay valid until the micro-batch has ended.
  Forward forward;
  /// Required. It follows `forward` on the same batch; the trainer calls `begin_backward_pass`.
  std::function<void(Batch const&)> backward;
  /// Stands in for a pass that has no data or no weight. By default it is the model's `idle`. Give
  /// one if the passes leave units out, or make other collective calls such as lookups.
  std::function<void(Pass)> idle{};
};

/// Every rank gives the same options.
struct TrainerOptions {
  /// Micro-batches that each rank runs in a step.
  Index accumulation = 1;
  /// If set, the samples in a step instead. The run then does not depend on the number of ranks.
  Index global_batch = 0;
  /// Run all of a step's rounds but the last under `no_sync`.
  bool no_sync = false;
  /// Mixed precision: an fp16 model gets a loss scaler. Off, the model must be fp32.
  bool use_amp = true;
  /// Used only if the model computes in fp16.
  LossScalerOptions loss_scaler{};
  /// By default the norm is only measured. See also `Trainer::clip_with`.
  ClipOptions clip{};

  /// The base rate of the optimizer that the trainer makes, if it is given no ready one.
  double lr = 3e-4;
  /// That optimizer's decay, which only tensors of two or more dimensions get.
  double weight_decay = 0;
  /// The dtype of that optimizer's state.
  DType state_dtype = DType::float32;

  /// Warm up and then follow a cosine, unless there is a `schedule`, or the optimizer has one of
  /// its own.
  bool use_warmup_cosine = true;
  /// By default a tenth of `total_steps`, from 1 to 5000.
  std::optional<Index> warmup_steps{};
  /// By default `max_steps`, or else the steps of all epochs, or else 10,000 for each epoch.
  std::optional<Index> total_steps{};
  /// The rate at which the cosine ends, in every parameter group that starts above it.
  double min_lr = 0;
  /// The rate, given a group's base rate and the updates so far. It runs on the host.
  std::function<double(double base, Index updates)> schedule{};

  /// Keep an average of the weights, and validate with it.
  std::optional<EmaOptions> ema{};
  /// Stop when one of these signals arrives. It must outlive the trainer.
  StopSignals const* stop_signals = nullptr;
};

namespace detail {

/// Returns an empty function if the rates are to stay as the optimizer has them.
std::function<double(double, Index)> schedule_for(TrainerOptions const& options,
                                                  bool optimizer_has_one, Index run_length);

}  // namespace detail
}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/train/options.ipp>
#endif
