#pragma once

#include <shardlib/fsdp/options.hpp>
#include <shardlib/optim/clip_policy.hpp>
#include <shardlib/optim/ema.hpp>
#include <shardlib/optim/loss_scaler.hpp>
#include <shardlib/optim/schedule.hpp>
#include <shardlib/parallel/pipeline_schedule.hpp>
#include <shardlib/parallel/stage_work.hpp>
#include <shardlib/train/stop_signals.hpp>

#include <functional>
#include <optional>
#include <span>

namespace shardlib {

/// The micro-batch that a pass is to work on. It is empty only if the model `has_experts()`: a rank
/// with no data then runs both passes with no tokens, since it must serve the others.
struct Batch {
  /// Numbers in the data set, valid until the next micro-batch, or the next stage.
  std::span<Index const> samples{};
  /// The steps before this one.
  Index step = 0;
  /// Its place among the step's micro-batches. Key dropout by this and `step`.
  Index number = 0;
  /// If set, in the placement's memory: backward multiplies the gradient of the loss by it.
  float const* loss_scale = nullptr;
  /// For a model of several stages: which to run, where to keep its activations, and its messages.
  StageWork work{};
};

/// Runs the model's units on a batch, and gives its weight and its unscaled loss. With a weight of
/// 0, no backward follows. Past the end of data of unknown length, call `idle` and give a weight of
/// 0. If the model `has_experts()`, the backward follows even then, and nothing idles.
using Forward = std::function<MicroBatch(Batch const&)>;

/// Says that each call of a pass runs one stage, the batch's `work.stage`. Every stage's forward
/// gives the micro-batch's weight, and only the last a loss. Other micro-batches come between a
/// forward and its backward, so keep what the backward needs by `work.slot`.
struct ByStage {
  /// The most bytes that one stage gives another for a micro-batch.
  std::size_t capacity = 0;
  /// The bytes that cross from stage `boundary` to the next in training, or back in backward. Every
  /// rank is asked about every boundary. By default, `capacity`. An empty batch always has none.
  std::function<std::size_t(Batch const&, int boundary, Pass)> bytes{};
  /// `Passes::idle` for one stage. By default it is the model's `idle`.
  std::function<void(int stage, Pass)> idle{};
  /// `bytes` for `evaluate`, whose samples are those of another data set. By default, `capacity`.
  std::function<std::size_t(Batch const&, int boundary)> evaluation_bytes{};
};

/// The user's maths, queued on the trainer's stream.
struct Passes {
  /// Required. The loss that it points to must stay valid until the micro-batch has ended.
  Forward forward;
  /// Required. It follows `forward` on the same batch; the trainer calls `begin_backward_pass`.
  std::function<void(Batch const&)> backward;
  /// Stands in for a pass that has no data or no weight. By default it is the model's `idle`. Give
  /// one if the passes leave units out, or make other collective calls such as lookups.
  std::function<void(Pass)> idle{};
  /// Required for a model of several stages, and allowed for any.
  std::optional<ByStage> by_stage{};
  /// The passes may be called while a GPU still runs those of the step before. They must then not
  /// touch pinned memory that those use, and a stop or a fault may come after one more step's.
  bool may_overlap = false;
};

/// Every rank gives the same options.
struct TrainerOptions {
  /// Micro-batches that each rank runs in a step.
  Index accumulation = 1;
  /// If set, the samples in a step instead. The run then does not depend on the number of ranks.
  Index global_batch = 0;
  /// Run all of a step's rounds but the last under `no_sync`, and in a pipeline all of them.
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

  /// The order of a staged model's passes. It is called once, with `rounds` micro-batches. The
  /// default is plain 1F1B where each rank has one stage.
  std::function<PipelineSchedule(PipelineShape const&)> pipeline_schedule = interleaved_one_f_one_b;

  /// The micro-batches that each of `data_ranks` runs in a full step, given the sampler's
  /// `micro_batch`. With it an engine can find its schedule's `slots` before there is a trainer.
  [[nodiscard]] Index rounds(Index micro_batch, int data_ranks) const;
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
