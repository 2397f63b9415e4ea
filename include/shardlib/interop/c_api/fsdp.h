/** @file
 * Models, and fully sharded training. A part of c.h.
 */
#ifndef SHARDLIB_INTEROP_C_API_FSDP_H
#define SHARDLIB_INTEROP_C_API_FSDP_H

#include <shardlib/interop/c_api/groups.h>

/* NOLINTBEGIN(modernize-use-using, readability-identifier-naming) */
#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/** Names and shapes, with no storage. Nothing about it is collective. */
typedef struct shardlib_model {
  uint64_t id; /**< Opaque. */
} shardlib_model;

/** The init ops of shardlib::init. */
enum shardlib_init_kind {
  SHARDLIB_INIT_FULL = 0,
  SHARDLIB_INIT_UNIFORM = 1,
  SHARDLIB_INIT_NORMAL = 2
};

/** The roles of shardlib::TensorRole. A buffer is whole on every rank, in `buffer_dtype`. */
enum shardlib_role {
  SHARDLIB_TRAINED = 0,
  SHARDLIB_FROZEN = 1,
  SHARDLIB_BUFFER = 2,
  SHARDLIB_AVERAGED_BUFFER = 3
};

/** How a tensor starts, and what it is for. By default it is trained from zeros. */
typedef struct shardlib_model_add_options {
  int init;             /**< A shardlib_init_kind. */
  double first;         /**< The value, the lower bound or the mean. */
  double second;        /**< The upper bound or the standard deviation. */
  int role;             /**< A shardlib_role. */
  uint64_t reserved[8]; /**< Zero. Later versions put new fields here. */
} shardlib_model_add_options;

/** An empty model. */
int shardlib_model_create(shardlib_model* model);

/** Adds a tensor. Ids count from 0. */
int shardlib_model_add(shardlib_model model, char const* name, int ndim, int64_t const* shape,
                       shardlib_model_add_options const* options, size_t* id);

/** Adds a frozen tensor that keeps `dtype` whatever the model's precision, such as the codes of a
 * quantised matrix. It holds zeros until it is loaded, or its shards are written. */
int shardlib_model_add_frozen(shardlib_model model, char const* name, int dtype, int ndim,
                              int64_t const* shape, size_t* id);

/** Gives a tensor another name. */
int shardlib_model_tie(shardlib_model model, char const* alias, size_t id);

/** Makes a unit of the tensors whose names are `prefix`, or start with it and a dot. Add units in
 * the order in which their forward passes start. They count from 1, and unit 0 takes the rest. */
int shardlib_model_add_unit(shardlib_model model, char const* prefix, size_t* unit);

/** A model whose parameters and gradients are sharded. */
typedef struct shardlib_fsdp {
  uint64_t id; /**< Opaque. */
} shardlib_fsdp;

/** The strategies of shardlib::Strategy. */
enum shardlib_strategy {
  SHARDLIB_FULL_SHARD = 0,
  SHARDLIB_SHARD_GRAD_OP = 1,
  SHARDLIB_NO_SHARD = 2,
  SHARDLIB_HYBRID_SHARD = 3
};

/** Which pass a unit is acquired for, so that the right one is prefetched. */
enum shardlib_pass { SHARDLIB_FORWARD = 0, SHARDLIB_BACKWARD = 1 };

/** When the unit that backward needs next is gathered. See shardlib::BackwardPrefetch. */
enum shardlib_backward_prefetch {
  SHARDLIB_PREFETCH_BEFORE = 0,
  SHARDLIB_PREFETCH_AFTER = 1,
  SHARDLIB_PREFETCH_OFF = 2
};

/** How weights or gradients are encoded while they travel. See shardlib::BlockCodec. */
enum shardlib_codec {
  SHARDLIB_CODEC_NONE = 0,
  SHARDLIB_CODEC_INT8 = 1,
  SHARDLIB_CODEC_FP8 = 2,
  SHARDLIB_CODEC_INT4 = 3
};

/** Every rank gives the same. Most fields are those of shardlib::ShardingOptions. */
typedef struct shardlib_fsdp_options {
  int param_dtype;          /**< Of weights and gradients: float32, bfloat16 or float16. */
  int strategy;             /**< A shardlib_strategy. */
  int shard_ranks;          /**< How many ranks share a hybrid replica. By default, a host's. */
  int limit_all_gathers;    /**< How many units can be live beside the root. The default is 2. */
  int overwrites_gradients; /**< The engine writes every gradient, so none is zeroed. */
  int gives_sums;           /**< The engine gives sums, not means. */
  uint64_t seed;            /**< Keys the init ops. */
  /** If set, it writes `count` row-major elements from `first` into host memory, and returns 0. The
   * init op fills what it leaves unwritten. It is called only while the model is created. On a
   * mesh too, elements are counted in the whole tensor. */
  int (*initial_values)(void* context, size_t id, int64_t first, int64_t count, float* values);
  void* context;         /**< Passed to `initial_values`. */
  uint64_t check_access; /**< For testing an engine: catch writes to weights, and reads after a
                            release. */
  int reduce_dtype;      /**< The dtype in which gradients are reduced: one of the same three. */
  int offload; /**< On a GPU, keep the shards and all state over them in pinned host memory. */
  int copying_gather;     /**< Gather into a buffer even where ranks could read slices in place. */
  int sync_module_states; /**< Take rank 0's `seed` and `initial_values`. */
  int forward_prefetch;   /**< SHARDLIB_OFF gathers a unit only when forward acquires it. */
  int backward_prefetch;  /**< A shardlib_backward_prefetch. */
  int buffer_dtype;       /**< Of the model's buffers: float32, bfloat16 or float16. */
  int master_dtype;   /**< With bfloat16 parameters it may be bfloat16, which saves the masters. */
  int gradient_dtype; /**< Of the gradient shards: float32 or bfloat16. */
  int gather_codec;   /**< A shardlib_codec, for weights. */
  int gradient_codec; /**< A shardlib_codec, for gradients. */
  int ranks_per_host; /**< If set, gathers and reductions have two levels. */
  int64_t host_copy;  /**< With two levels, each host keeps what has crossed to it. */
  /** On a mesh, the axes whose ranks see different micro-batches. By default it is "data". */
  char const* const* data_axes;
  size_t data_axis_count; /**< The length of `data_axes`. */
  uint64_t reserved[6];   /**< Zero. Later versions put new fields here. */
} shardlib_fsdp_options;

/** Collective. Each rank allocates and initialises its own slices. The model is not kept. */
int shardlib_fsdp_create(shardlib_group group, shardlib_model model,
                         shardlib_fsdp_options const* options, shardlib_fsdp* fsdp);

/** The unit that holds a tensor. One that is tied across units is in the unit around them. */
int shardlib_fsdp_unit_of(shardlib_fsdp fsdp, size_t id, size_t* unit);

/** Collective. Starts gathering a unit, unless it is gathered or a live unit has its buffer. */
int shardlib_fsdp_prefetch(shardlib_fsdp fsdp, size_t unit);

/** Collective. Makes a unit's weights whole, for work on `stream`. Acquires are counted. */
int shardlib_fsdp_acquire(shardlib_fsdp fsdp, size_t unit, int pass, void* stream);

/** Collective. Ends an acquire. Work that is already queued on `stream` may still read the unit. */
int shardlib_fsdp_release(shardlib_fsdp fsdp, size_t unit, void* stream);

/** Collective. Gives the weight of the next micro-batch, such as its count of tokens, or 0 for no
 * data. `loss` is null, or its mean loss in the device's memory, which is read when the stream gets
 * here. Call it once for each micro-batch. Ranks that share one each give the figures of all of it.
 */
int shardlib_fsdp_begin_backward_pass(shardlib_fsdp fsdp, float weight, float const* loss,
                                      void* stream);

/** Collective. Lends a unit's gradients, zeroed unless `overwrites_gradients`. They are counted. */
int shardlib_fsdp_acquire_gradients(shardlib_fsdp fsdp, size_t unit, void* stream);

/** Says, while its gradients are lent, that this micro-batch gives a tensor none. */
int shardlib_fsdp_mark_unused(shardlib_fsdp fsdp, size_t id, void* stream);

/** Collective. Ends a loan of gradients. The last one for a unit reduces them. */
int shardlib_fsdp_finish_backward(shardlib_fsdp fsdp, size_t unit, void* stream);

/** Collective. Stands in for a whole pass on a rank that has no data. */
int shardlib_fsdp_idle(shardlib_fsdp fsdp, int pass, void* stream);

/** @{
 * A whole tensor, whose unit or its gradients must be acquired, unless it is a buffer. The address
 * holds this tensor only during an acquire. It never changes, except under keep_gathered and after
 * a purge. Weights must not be written. On a mesh it is the array that shardlib_fsdp_local
 * describes. */
int shardlib_fsdp_weights(shardlib_fsdp fsdp, size_t id, void** data);
int shardlib_fsdp_gradient(shardlib_fsdp fsdp, size_t id, void** data);
/** @} */

/** @{
 * The same as DLPack tensors. Each keeps the memory until its deleter is called, so a purge or the
 * end of keep_gathered that would free it is refused. */
int shardlib_fsdp_weights_to_dlpack(shardlib_fsdp fsdp, size_t id, DLManagedTensor** tensor);
int shardlib_fsdp_gradient_to_dlpack(shardlib_fsdp fsdp, size_t id, DLManagedTensor** tensor);
/** @} */

/** Collective. From now on steps leave just the picked tensors alone, and keep their optimizer
 * state. With null `patterns`, all train again. */
int shardlib_fsdp_set_frozen(shardlib_fsdp fsdp, char const* patterns);

/** @{
 * Backward passes that begin between these two calls send no gradients. Each rank sums its own,
 * which the next pass after them or the step reduces. Every rank calls them alike. */
int shardlib_fsdp_begin_no_sync(shardlib_fsdp fsdp);
int shardlib_fsdp_end_no_sync(shardlib_fsdp fsdp);
/** @} */

/** @{
 * Collective. Every unit stays gathered between these two calls, so any rank can run any number of
 * forward passes alone. No unit may be acquired at either call. */
int shardlib_fsdp_begin_keep_gathered(shardlib_fsdp fsdp);
int shardlib_fsdp_end_keep_gathered(shardlib_fsdp fsdp);
/** @} */

/** Collective. Frees the buffers that units are gathered into. The next pass allocates them again.
 */
int shardlib_fsdp_purge(shardlib_fsdp fsdp);

/** Collective. Lists this rank's piece of every tensor, which work on `stream` may then read and
 * write until the next pass. The list lasts as long as the model. To train with an optimizer of
 * your own, use a shardlib_updater instead. A tensor that is split in segments may have several
 * pieces, which follow each other. */
int shardlib_fsdp_begin_access(shardlib_fsdp fsdp, void* stream, shardlib_shard const** shards,
                               size_t* count);

/** Collective. Follows a write to the shards, and refreshes the engine's copy of the weights. */
int shardlib_fsdp_end_write(shardlib_fsdp fsdp, void* stream);

/** The arrays that a rank keeps of a tensor. A frozen one has only its values. */
enum shardlib_shard_array {
  SHARDLIB_VALUES = 0,
  /** The values in `param_dtype`, which are the same memory unless that is narrower. */
  SHARDLIB_COMPUTE_COPY = 1
};

/** Lends this rank's piece of a tensor, in one dimension, for a framework that updates it by
 * itself. `array` is a shardlib_shard_array, and `shard` gets which elements these are. The address
 * never changes. Use it after shardlib_fsdp_begin_access. It refuses a tensor that is placed
 * with several segments. */
int shardlib_fsdp_shard_to_dlpack(shardlib_fsdp fsdp, size_t id, int array, shardlib_shard* shard,
                                  DLManagedTensor** tensor);

/** Frees the gradient shards for good, for a framework that keeps gradients in its own memory.
 * Every rank calls it, before any backward pass. The model then takes no optimizer and no no_sync.
 * All of its ranks must be data ranks. */
int shardlib_fsdp_free_gradient_shards(shardlib_fsdp fsdp);

/** How many elements the gradient slice of a trained tensor's unit has, and at which of them this
 * rank's piece of that tensor starts. */
int shardlib_fsdp_gradient_slice(shardlib_fsdp fsdp, size_t id, int64_t* size, int64_t* offset);

/** Collective. shardlib_fsdp_finish_backward for such a model. The sum over the ranks of weight
 * times gradient overwrites `slice`, or with `adds` is added to it. That is in `gradient_dtype` and
 * aligned to 64 bytes, and is the model's until the next shardlib_fsdp_begin_access. */
int shardlib_fsdp_finish_backward_into(shardlib_fsdp fsdp, size_t unit, void* slice, int adds,
                                       void* stream);

/** What a framework has written during an access. */
enum shardlib_written {
  SHARDLIB_WROTE_NOTHING = 0,
  SHARDLIB_WROTE_VALUES_AND_COPIES = 1,
  SHARDLIB_WROTE_VALUES = 2
};

/** Collective. Ends an access to a model whose gradient shards are freed, and its backward passes
 * so far. `written` is a shardlib_written. */
int shardlib_fsdp_end_access(shardlib_fsdp fsdp, int written, void* stream);

/** @{
 * Ends a handle. The object goes when nothing that was made from it is left. */
int shardlib_model_destroy(shardlib_model model);
int shardlib_fsdp_destroy(shardlib_fsdp fsdp);
/** @} */

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-use-using, readability-identifier-naming) */

#endif
