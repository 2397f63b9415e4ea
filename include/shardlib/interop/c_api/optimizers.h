/** @file
 * Optimizers and the step, the loss scaler, and averages of the weights. A part of c.h.
 */
#ifndef SHARDLIB_INTEROP_C_API_OPTIMIZERS_H
#define SHARDLIB_INTEROP_C_API_OPTIMIZERS_H

#include <shardlib/interop/c_api/tables.h>

/* NOLINTBEGIN(modernize-use-using, readability-identifier-naming) */
#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/** An optimizer over a sharded model, or over tables. */
typedef struct shardlib_optimizer {
  uint64_t id; /**< Opaque. */
} shardlib_optimizer;

/** The update rules, which are PyTorch's. */
enum shardlib_optimizer_kind { SHARDLIB_ADAMW = 0, SHARDLIB_SGD = 1 };

/** Which of a parameter group's numbers count, as bits. */
enum shardlib_group_sets { SHARDLIB_SETS_LR = 1, SHARDLIB_SETS_WEIGHT_DECAY = 2 };

/** Tensors with a rate or a decay of their own. A tensor is in the first group that picks it. */
typedef struct shardlib_parameter_group {
  char const* patterns; /**< Required. Each must match some tensor. */
  int64_t sets; /**< Required: shardlib_group_sets bits. The other number is the optimizer's. */
  double lr;    /**< The group's rate. */
  double weight_decay;  /**< The group's decay. */
  uint64_t reserved[4]; /**< Zero. Later versions put new fields here. */
} shardlib_parameter_group;

/** Here zero is a value like any other, so start from shardlib_optimizer_defaults. */
typedef struct shardlib_optimizer_options {
  int kind;            /**< A shardlib_optimizer_kind. */
  int decayed_ndim;    /**< Tensors of fewer dimensions do not decay: 2 spares biases and norms. */
  double lr;           /**< Until shardlib_optimizer_set_lr. */
  double weight_decay; /**< Decoupled under AdamW, and an L2 penalty under SGD. */
  double beta1;        /**< For AdamW. */
  double beta2;        /**< For AdamW. */
  double eps;          /**< For AdamW. */
  double momentum;     /**< For SGD. */
  shardlib_parameter_group const* groups; /**< A decay that they set overrides `decayed_ndim`. */
  size_t group_count;                     /**< The length of `groups`. */
  char const* only;     /**< If set, patterns. It leaves the other tensors to another optimizer. */
  int nesterov;         /**< For SGD: look ahead along the momentum. */
  int state_dtype;      /**< Of the moments: float32 or bfloat16. */
  uint64_t reserved[4]; /**< Zero. Later versions put new fields here. */
} shardlib_optimizer_options;

/** What a step found and did. It is the same on every rank. */
typedef struct shardlib_step_report {
  int64_t updates;      /**< So far. A skipped step is not one. */
  double loss;          /**< The weighted mean of the micro-batches' losses. */
  double grad_norm;     /**< The norm of the mean gradient, before clipping. */
  int skipped;          /**< The norm was not finite, or no rank had data. */
  double lr;            /**< The rate of the last update, outside any group. */
  double total_weight;  /**< The sum of the micro-batches' weights over all ranks. */
  double loss_scale;    /**< What the engine multiplied the gradients by: 1 without a scaler. */
  double clip_factor;   /**< What clipping multiplied the gradient by. */
  uint64_t reserved[4]; /**< Zero. Later versions put new fields here. */
} shardlib_step_report;

/** PyTorch's defaults for that kind. */
shardlib_optimizer_options shardlib_optimizer_defaults(int kind);

/** Collective. */
int shardlib_optimizer_create(shardlib_fsdp fsdp, shardlib_optimizer_options const* options,
                              shardlib_optimizer* optimizer);

/** Collective. The same over the tables that have no sparse optimizer, so make it after those. A
 * step costs all their rows. See shardlib::DenseTables. */
int shardlib_optimizer_create_dense(shardlib_tables tables,
                                    shardlib_optimizer_options const* options,
                                    shardlib_optimizer* optimizer);

/** How row-wise Adagrad applies a weight decay. See shardlib::rows::Decay. */
enum shardlib_decay {
  SHARDLIB_DECAY_NONE = 0,
  SHARDLIB_DECAY_L2 = 1,
  SHARDLIB_DECAY_DECOUPLED = 2
};

/** Every rank gives the same. An option that the rule does not have is an error. */
typedef struct shardlib_sparse_options {
  int rule;            /**< A shardlib_row_rule. */
  int decay;           /**< For row-wise Adagrad: a shardlib_decay. */
  double lr;           /**< The default is 0.01. */
  double weight_decay; /**< It reaches only the rows that a step touches. */
  double beta1;        /**< For Adam: 0.9 by default, or 0 with SHARDLIB_OFF. */
  double beta2;        /**< For Adam: 0.999 by default. */
  double eps;       /**< For all but SGD: 1e-10 for Adagrad by default, and 1e-8 for the others. */
  char const* only; /**< If set, patterns. It leaves the other tables to another optimizer. */
  int64_t in_backward; /**< Update at the end of each backward, with no step, clip or skip. */
  shardlib_parameter_group const* groups; /**< Tables with a rate or a decay of their own. */
  size_t group_count;                     /**< The length of `groups`. */
  uint64_t reserved[8];                   /**< Zero. Later versions put new fields here. */
} shardlib_sparse_options;

/** Collective. An optimizer that updates only the rows that a step has touched. */
int shardlib_optimizer_create_sparse(shardlib_tables tables, shardlib_sparse_options const* options,
                                     shardlib_optimizer* optimizer);

/** Sets the rate of later steps. A group with a rate of its own keeps its ratio to the optimizer's.
 * Every rank sets the same. */
int shardlib_optimizer_set_lr(shardlib_optimizer optimizer, double lr, void* stream);

/** Sets each group's rate, and the optimizer's, to `rate` of the one that it was made with. */
int shardlib_optimizer_set_rates(shardlib_optimizer optimizer,
                                 double (*rate)(void* context, double first), void* context,
                                 void* stream);

/** Collective. Divides by the total weight, clips the L2 norm to `max_norm` unless that is 0,
 * updates, and clears the gradients. The host waits only if `report` is not null. */
int shardlib_step(shardlib_optimizer optimizer, double max_norm, void* stream,
                  shardlib_step_report* report);

/** Collective. Clears the gradients without updating. */
int shardlib_discard(shardlib_optimizer optimizer, void* stream);

/** The norms of shardlib::Norm. */
enum shardlib_norm { SHARDLIB_NORM_L2 = 0, SHARDLIB_NORM_L1 = 1, SHARDLIB_NORM_MAX = 2 };

/** How a step clips. By default it only measures the L2 norm. See shardlib::ClipOptions. */
typedef struct shardlib_clip {
  double max_norm;        /**< The limit on the norm of the mean gradient. */
  int norm;               /**< A shardlib_norm. */
  int error_if_nonfinite; /**< A norm that is not finite is an error on every rank. */
  uint64_t reserved[4];   /**< Zero. Later versions put new fields here. */
} shardlib_clip;

/** @{
 * Collective. The same two calls for several optimizers, dense or sparse, which then share one
 * norm, one clip and one skip. The report is the first one's. */
int shardlib_step_together(shardlib_optimizer const* optimizers, size_t count,
                           shardlib_clip const* clip, void* stream, shardlib_step_report* report);
int shardlib_discard_together(shardlib_optimizer const* optimizers, size_t count, void* stream);
/** @} */

/** An optimizer of your own. It does all of a step but the formula, and holds your state. */
typedef struct shardlib_updater {
  uint64_t id; /**< Opaque. */
} shardlib_updater;

/** The most arrays of state that an updater keeps for each tensor. */
#define SHARDLIB_MAX_STATES 4

/** This rank's piece of a trained tensor. Its arrays lie where the model's shards do. */
typedef struct shardlib_parameter {
  size_t id;                   /**< The tensor's number in its model. */
  shardlib_shard const* shard; /**< Its name and shape, and which of its elements these are. */
  int64_t count;               /**< The length of each array. It may be 0. */
  float* weights;              /**< The values to update. */
  float const* gradient;       /**< The mean gradient, already unscaled and clipped. */
  float* state[SHARDLIB_MAX_STATES]; /**< One array for each name of state. They start as zeros. */
  uint64_t reserved[4];              /**< Zero. Later versions put new fields here. */
} shardlib_parameter;

/** Updates `count` pieces in the order of `stream`. `update` counts the updates, from 1. Every
 * rank gets the same tensors, so it may make collective calls. Frozen and unused ones are left out.
 * A tensor that is split in segments comes as one or more pieces in a row, and ranks differ in how
 * many. */
typedef void (*shardlib_update)(void* context, shardlib_parameter const* parameters, size_t count,
                                int64_t update, void* stream);

/** Every rank gives the same. */
typedef struct shardlib_updater_options {
  /** Checkpoints hold the state as "TENSOR.NAME", and the count as "updater.updates". */
  char const* const* state_names;
  size_t state_count;   /**< The length of `state_names`. */
  shardlib_clip clip;   /**< How each step clips. */
  uint64_t reserved[8]; /**< Zero. Later versions put new fields here. */
} shardlib_updater_options;

/** Collective. It takes all of a model's trained tensors, whose masters and gradient shards must be
 * float32. */
int shardlib_updater_create(shardlib_fsdp fsdp, shardlib_updater_options const* options,
                            shardlib_updater* updater);

/** Collective. Finds and clips the mean gradient, and calls `update` unless the step is skipped. It
 * then refreshes the engine's weights and clears the gradients. The host waits for `stream`, before
 * `update` and after it. `report` may be null, and its `lr` is 0. */
int shardlib_updater_step(shardlib_updater updater, shardlib_update update, void* context,
                          void* stream, shardlib_step_report* report);

/** Collective. Clears the gradients without updating. */
int shardlib_updater_discard(shardlib_updater updater, void* stream);

/** A piece of a tensor that the caller holds with its moments, all in the device's memory, and the
 * numbers of its next update. Here zero is a value like any other. */
typedef struct shardlib_adamw_piece {
  int64_t count;               /**< The length of each array. It may be 0. */
  float* weights;              /**< The values to update. */
  float const* gradient;       /**< It is only read. */
  float const* gradient_scale; /**< If set, one number that multiplies the gradient. */
  float* exp_avg;              /**< The first moment. */
  float* exp_avg_sq;           /**< The second moment. */
  void* copy;                  /**< If set, it gets the new weights too. */
  int copy_dtype;              /**< Of `copy`: float32, bfloat16 or float16. */
  int64_t update;              /**< The number of this update, from 1. */
  double lr;                   /**< As in shardlib_optimizer_options. */
  double weight_decay;         /**< The same. */
  double beta1;                /**< The same. */
  double beta2;                /**< The same. */
  double eps;                  /**< The same. */
  uint64_t reserved[4];        /**< Zero. Later versions put new fields here. */
} shardlib_adamw_piece;

/** AdamW's formula alone, in one pass over each piece, for a framework that keeps its optimizer's
 * state by itself. It is not collective, and skips nothing. An error leaves all pieces untouched.
 */
int shardlib_adamw_update(shardlib_group group, shardlib_adamw_piece const* pieces, size_t count,
                          void* stream);

/** Keeps float16 gradients from vanishing. See shardlib::LossScaler. */
typedef struct shardlib_scaler {
  uint64_t id; /**< Opaque. */
} shardlib_scaler;

/** Every rank gives the same. The defaults are PyTorch's. */
typedef struct shardlib_scaler_options {
  float initial_scale;     /**< The default is 65536. */
  float growth_factor;     /**< It multiplies the scale after a run of clean steps: 2 by default. */
  double backoff_factor;   /**< It multiplies the scale after an overflow: 0.5 by default. */
  int64_t growth_interval; /**< The length of that run of clean steps: 2000 by default. */
  uint64_t reserved[8];    /**< Zero. Later versions put new fields here. */
} shardlib_scaler_options;

/** Collective. */
int shardlib_scaler_create(shardlib_group group, shardlib_scaler_options const* options,
                           shardlib_scaler* scaler);

/** The scale, in the device's memory, for work on `stream` before the next step. The engine
 * multiplies the gradient of its loss by it. */
int shardlib_scaler_scale(shardlib_scaler scaler, void* stream, float const** scale);

/** @{
 * Later steps divide this scaler's scale out, and adapt it. A null scaler instead says that the
 * gradients are not scaled, although another model's may be. */
int shardlib_optimizer_use_scaler(shardlib_optimizer optimizer, shardlib_scaler const* scaler);
int shardlib_updater_use_scaler(shardlib_updater updater, shardlib_scaler const* scaler);
/** @} */

/** An exponential moving average of a model's weights and buffers. See shardlib::Ema. */
typedef struct shardlib_ema {
  uint64_t id; /**< Opaque. */
} shardlib_ema;

/** Every rank gives the same. */
typedef struct shardlib_ema_options {
  double decay;         /**< What each blend keeps of the average. The default is 0.999. */
  int64_t every;        /**< It blends after every so many updates. The default is 1. */
  int biased;           /**< The starting values count in the average, and only fade. */
  int offload_to_host;  /**< On a GPU, keep it in pinned host memory. */
  uint64_t reserved[8]; /**< Zero. Later versions put new fields here. */
} shardlib_ema_options;

/** Collective. It starts as a copy, which follows loads of the model until its first update. */
int shardlib_ema_create(shardlib_fsdp fsdp, shardlib_ema_options const* options, shardlib_ema* ema);

/** Collective. Blends the weights in after a step of `optimizer`, unless that was skipped. The host
 * does not wait. */
int shardlib_ema_follow_step(shardlib_ema ema, shardlib_optimizer optimizer, void* stream);

/** Collective. Blends the weights in. Call it after an updater's step that was not skipped. */
int shardlib_ema_update(shardlib_ema ema, void* stream);

/** Collective. Runs `work` with the average in the model, to evaluate or export it. The model then
 * has its own bits back. Unless `work` returns 0, this fails with its last error. */
int shardlib_ema_swapped_in(shardlib_ema ema, int (*work)(void* context), void* context,
                            void* stream);

/** Collective. Starts the average again from the model's weights. */
int shardlib_ema_reset(shardlib_ema ema, void* stream);

/** Collective. Puts the average in the model for good. */
int shardlib_ema_restore(shardlib_ema ema, void* stream);

/** @{
 * Ends a handle. The object goes when nothing that was made from it is left. */
int shardlib_optimizer_destroy(shardlib_optimizer optimizer);
int shardlib_updater_destroy(shardlib_updater updater);
int shardlib_scaler_destroy(shardlib_scaler scaler);
int shardlib_ema_destroy(shardlib_ema ema);
/** @} */

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-use-using, readability-identifier-naming) */

#endif
