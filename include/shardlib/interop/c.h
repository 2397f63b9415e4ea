/** @file
 * The C99 interface. One C++ file of the program includes <shardlib/interop/c_implementation.hpp>,
 * or for GPUs one CUDA file includes <shardlib/interop/c_implementation_cuda.cuh>.
 *
 * - A function returns SHARDLIB_OK, or an error code and leaves its results unwritten.
 * - A handle is a number that is never reused. Zero, or one that was destroyed, is an error.
 * - An object keeps what it was made from alive, so handles can be destroyed in any order.
 * - Options that are zero, or a null pointer to them, mean the defaults unless stated.
 * - A `stream` is a cudaStream_t. Null is the group's own, kept in order with CUDA's default
 *   stream. CPUs ignore it.
 * - All ranks make the calls that are marked collective, in one order, from one thread at a time.
 * - Each function has the contract of the C++ call that it is named for.
 */
#ifndef SHARDLIB_INTEROP_C_H
#define SHARDLIB_INTEROP_C_H

#include <shardlib/core/version.h>

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

/* NOLINTBEGIN(modernize-use-using, readability-identifier-naming) */
#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* Errors */

/** What a function returns. The errors are those of shardlib::ErrorKind. */
enum shardlib_status {
  SHARDLIB_OK = 0,
  SHARDLIB_ERROR_USAGE = 1,
  SHARDLIB_ERROR_SHAPE = 2,
  SHARDLIB_ERROR_OUT_OF_MEMORY = 3,
  SHARDLIB_ERROR_FILE = 4,
  SHARDLIB_ERROR_SYSTEM = 5,
  SHARDLIB_ERROR_DEVICE = 6,
  SHARDLIB_ERROR_MISMATCH = 7,
  SHARDLIB_ERROR_TIMEOUT = 8,
  SHARDLIB_ERROR_RANK_FAILED = 9,
  SHARDLIB_ERROR_TRANSPORT = 10,
  SHARDLIB_ERROR_NUMERIC = 11
};

/** The cause and remedy of this thread's last error, or "", until its next error or launch. */
char const* shardlib_last_error(void);

/* Groups */

/** Ranks that communicate. */
typedef struct shardlib_group {
  uint64_t id; /**< Opaque. */
} shardlib_group;

/** The caller's pool. Its context must outlive all that the group has allocated. */
typedef struct shardlib_allocator {
  void* context; /**< Passed to both functions. */
  /** Memory aligned to 64 bytes, for work on `stream`, or null if there is none left. */
  void* (*allocate)(void* context, size_t bytes, void* stream);
  /** Work that is already queued on `stream` may still use the memory. */
  void (*deallocate)(void* context, void* data, size_t bytes, void* stream);
} shardlib_allocator;

/** Every rank gives the same timeout and check. */
typedef struct shardlib_group_options {
  int64_t timeout_ms;           /**< How long any wait may take. The default is 10 minutes. */
  int check_calls;              /**< Compare every call across ranks, as shared memory does. */
  shardlib_allocator allocator; /**< Not used for memory that ranks share, nor over MPI. */
  uint64_t reserved[8];         /**< Zero. Later versions put new fields here. */
} shardlib_group_options;

/** Host memory that travels to or from another rank. It is never empty. */
typedef struct shardlib_message {
  int peer;     /**< Never this rank. */
  void* data;   /**< Only read, if it is sent. */
  size_t bytes; /**< The peer's matching message has as many. */
} shardlib_message;

/** The caller's transport. Its context must outlive the group and all that is made on it. */
typedef struct shardlib_transport {
  int rank;      /**< From 0. */
  int size;      /**< The number of ranks. */
  void* context; /**< Passed to `exchange`. */
  /** Starts all sends and receives, and returns 0 when all have ended. Messages between two ranks
   * match in order. On failure it lets go of the memory, and returns SHARDLIB_ERROR_TIMEOUT or any
   * other number. */
  int (*exchange)(void* context, shardlib_message const* sends, size_t send_count,
                  shardlib_message const* receives, size_t receive_count, int64_t timeout_ms);
  uint64_t reserved[8]; /**< Zero. Later versions put new fields here. */
} shardlib_transport;

/** Runs `body` on new ranks of this host, threads or a process for each GPU, and waits. Its
 * group is destroyed on return. Unless it returns 0, all ranks fail with its last error. */
int shardlib_launch(int ranks, shardlib_group_options const* options,
                    int (*body)(shardlib_group world, void* context), void* context);

/** Collective. The ranks that torchrun, mpirun or srun has started, or this process alone. */
int shardlib_group_connect(shardlib_group_options const* options, shardlib_group* group);

/** Collective. On the caller's communicator: the address of an ncclComm_t for GPUs, which must
 * outlive the group, or of an MPI_Comm if the implementation was built with shardlib::mpi. */
int shardlib_group_borrow(void* communicator, shardlib_group_options const* options,
                          shardlib_group* group);

/** Collective. On the caller's transport, for CPUs only. */
int shardlib_group_from_transport(shardlib_transport const* transport,
                                  shardlib_group_options const* options, shardlib_group* group);

/** Collective. Ranks of one colour, 0 or more, form a group that is ordered by key. */
int shardlib_group_split(shardlib_group group, int color, int key, shardlib_group* part);

/** This rank's number, from 0. */
int shardlib_group_rank(shardlib_group group, int* rank);
/** The number of ranks. */
int shardlib_group_size(shardlib_group group, int* size);

/** Waits for a stream, until the deadline or the failure of a rank. It is not collective. */
int shardlib_group_synchronize(shardlib_group group, void* stream);

/** How contributions combine. */
enum shardlib_reduce_op { SHARDLIB_SUM = 0, SHARDLIB_MAX = 1, SHARDLIB_MIN = 2 };

/** @{
 * Collective, in the order of `stream`. The tensors are contiguous, of one dtype and on the group's
 * device, and stay valid until the stream has passed the call. Reductions take float32, bfloat16,
 * float64, int32 and int64. */
int shardlib_barrier(shardlib_group group, void* stream);
int shardlib_broadcast(shardlib_group group, DLTensor const* data, int root, void* stream);
int shardlib_all_gather(shardlib_group group, DLTensor const* input, DLTensor const* output,
                        void* stream);
int shardlib_all_reduce(shardlib_group group, DLTensor const* input, DLTensor const* output, int op,
                        void* stream);
int shardlib_reduce_scatter(shardlib_group group, DLTensor const* input, DLTensor const* output,
                            int op, void* stream);
/** @} */

/* Sharded tensors */

/** A tensor of which each rank holds one box. */
typedef struct shardlib_tensor {
  uint64_t id; /**< Opaque. */
} shardlib_tensor;

/** The dtypes of shardlib::DType. */
enum shardlib_dtype {
  SHARDLIB_FLOAT32 = 0,
  SHARDLIB_BFLOAT16 = 1,
  SHARDLIB_FLOAT16 = 2,
  SHARDLIB_FLOAT64 = 3,
  SHARDLIB_INT8 = 4,
  SHARDLIB_UINT8 = 5,
  SHARDLIB_INT16 = 6,
  SHARDLIB_UINT16 = 7,
  SHARDLIB_INT32 = 8,
  SHARDLIB_UINT32 = 9,
  SHARDLIB_INT64 = 10,
  SHARDLIB_UINT64 = 11,
  SHARDLIB_BOOL = 12
};

/** As the dimension to cut: none, so that every rank holds the whole tensor. */
#define SHARDLIB_REPLICATED INT32_MIN

/** Collective. A tensor of zeros, cut along `dim` as torch.chunk cuts. */
int shardlib_tensor_create(shardlib_group group, char const* name, int dtype, int ndim,
                           int64_t const* shape, int dim, shardlib_tensor* tensor);

/** Collective. A tensor over each rank's `local` box, which starts at its `offsets`. The boxes hold
 * each element once. On success the tensor calls the deleter of `local` when it is done with it. An
 * error on any rank is returned on all, and leaves `local` the caller's. */
int shardlib_tensor_from_dlpack(shardlib_group group, char const* name, int ndim,
                                int64_t const* shape, int64_t const* offsets,
                                DLManagedTensor* local, shardlib_tensor* tensor);

/** Lends this rank's box, which lasts until its deleter is called even if the tensor is destroyed.
 * `offsets` is null, or gets where the box starts in each dimension. */
int shardlib_tensor_to_dlpack(shardlib_tensor tensor, int64_t* offsets, DLManagedTensor** local);

/** Collective. Copies between two layouts of one group, shape and dtype, and waits for that. */
int shardlib_tensor_reshard_into(shardlib_tensor from, shardlib_tensor to);

/* Models */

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

/** The roles of shardlib::TensorRole. A buffer is float32, and whole on every rank. */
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

/** Gives a tensor another name. */
int shardlib_model_tie(shardlib_model model, char const* alias, size_t id);

/** Makes a unit of the tensors whose names are `prefix`, or start with it and a dot. Add units in
 * the order in which their forward passes start. They count from 1, and unit 0 takes the rest. */
int shardlib_model_add_unit(shardlib_model model, char const* prefix, size_t* unit);

/* Fully sharded training */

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

/** Every rank gives the same. See shardlib::ShardingOptions. */
typedef struct shardlib_fsdp_options {
  int param_dtype;          /**< Of weights and gradients: float32 or bfloat16. Sums are float32. */
  int strategy;             /**< A shardlib_strategy. */
  int shard_ranks;          /**< How many ranks share a hybrid replica. By default, a host's. */
  int limit_all_gathers;    /**< How many units can be live beside the root. The default is 2. */
  int overwrites_gradients; /**< The engine writes every gradient, so none is zeroed. */
  int gives_sums;           /**< The engine gives sums, not means. */
  uint64_t seed;            /**< Keys the init ops. */
  /** If set, it writes `count` row-major elements from `first` into host memory, and returns 0. The
   * init op fills what it leaves unwritten. It is called only during shardlib_fsdp_create. */
  int (*initial_values)(void* context, size_t id, int64_t first, int64_t count, float* values);
  void* context;         /**< Passed to `initial_values`. */
  uint64_t check_access; /**< For testing an engine: catch writes to weights, and reads after a
                            release. */
  uint64_t reserved[15]; /**< Zero. Later versions put new fields here. */
} shardlib_fsdp_options;

/** Collective. Each rank allocates and initialises its own slices. The model is not kept. */
int shardlib_fsdp_create(shardlib_group group, shardlib_model model,
                         shardlib_fsdp_options const* options, shardlib_fsdp* fsdp);

/** The unit that holds a tensor. One that is tied across units is in the unit around them. */
int shardlib_fsdp_unit_of(shardlib_fsdp fsdp, size_t id, size_t* unit);

/** Collective. Makes a unit's weights whole, for work on `stream`. Acquires are counted. */
int shardlib_fsdp_acquire(shardlib_fsdp fsdp, size_t unit, int pass, void* stream);

/** Collective. Ends an acquire. Work that is already queued on `stream` may still read the unit. */
int shardlib_fsdp_release(shardlib_fsdp fsdp, size_t unit, void* stream);

/** Collective. Gives the weight of the next micro-batch, such as its count of tokens, or 0 for no
 * data. `loss` is null, or its mean loss in the device's memory, which is read when the stream gets
 * here. Call it once for each micro-batch. */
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
 * never changes, but holds this tensor only during an acquire. Weights must not be written. */
int shardlib_fsdp_weights(shardlib_fsdp fsdp, size_t id, void** data);
int shardlib_fsdp_gradient(shardlib_fsdp fsdp, size_t id, void** data);
/** @} */

/** @{
 * The same as DLPack tensors. Each keeps the memory until its deleter is called. */
int shardlib_fsdp_weights_to_dlpack(shardlib_fsdp fsdp, size_t id, DLManagedTensor** tensor);
int shardlib_fsdp_gradient_to_dlpack(shardlib_fsdp fsdp, size_t id, DLManagedTensor** tensor);
/** @} */

/* The step */

/** An optimizer over a sharded model. */
typedef struct shardlib_optimizer {
  uint64_t id; /**< Opaque. */
} shardlib_optimizer;

/** The update rules, which are PyTorch's. */
enum shardlib_optimizer_kind { SHARDLIB_ADAMW = 0, SHARDLIB_SGD = 1 };

/** Here zero is a value like any other, so start from shardlib_optimizer_defaults. */
typedef struct shardlib_optimizer_options {
  int kind;             /**< A shardlib_optimizer_kind. */
  int decayed_ndim;     /**< Tensors of fewer dimensions do not decay: 2 spares biases and norms. */
  double lr;            /**< Until shardlib_optimizer_set_lr. */
  double weight_decay;  /**< Decoupled under AdamW, and an L2 penalty under SGD. */
  double beta1;         /**< For AdamW. */
  double beta2;         /**< For AdamW. */
  double eps;           /**< For AdamW. */
  double momentum;      /**< For SGD. */
  uint64_t reserved[8]; /**< Zero. Later versions put new fields here. */
} shardlib_optimizer_options;

/** What a step found and did. It is the same on every rank. */
typedef struct shardlib_step_report {
  int64_t updates;      /**< So far. A skipped step is not one. */
  double loss;          /**< The weighted mean of the micro-batches' losses. */
  double grad_norm;     /**< The L2 norm of the mean gradient, before clipping. */
  int skipped;          /**< The norm was not finite, or no rank had data. */
  uint64_t reserved[8]; /**< Zero. Later versions put new fields here. */
} shardlib_step_report;

/** PyTorch's defaults for that kind. */
shardlib_optimizer_options shardlib_optimizer_defaults(int kind);

/** Collective. */
int shardlib_optimizer_create(shardlib_fsdp fsdp, shardlib_optimizer_options const* options,
                              shardlib_optimizer* optimizer);

/** Sets the rate of later steps. Every rank sets the same. */
int shardlib_optimizer_set_lr(shardlib_optimizer optimizer, double lr, void* stream);

/** Collective. Divides by the total weight, clips to `max_norm` unless that is 0, updates, and
 * clears the gradients. The host waits only if `report` is not null. */
int shardlib_step(shardlib_optimizer optimizer, double max_norm, void* stream,
                  shardlib_step_report* report);

/** Collective. Clears the gradients without updating. */
int shardlib_discard(shardlib_optimizer optimizer, void* stream);

/* Checkpoints */

/** What is saved or loaded together. */
typedef struct shardlib_state {
  uint64_t id; /**< Opaque. */
} shardlib_state;

/** An empty state of a group. It is not collective. */
int shardlib_state_create(shardlib_group group, shardlib_state* state);

/** @{
 * Adds an entry. Every rank adds the same. A variable must outlive the state. */
int shardlib_state_add_fsdp(shardlib_state state, shardlib_fsdp fsdp);
int shardlib_state_add_optimizer(shardlib_state state, shardlib_optimizer optimizer);
int shardlib_state_add_tensor(shardlib_state state, shardlib_tensor tensor);
int shardlib_state_add_integer(shardlib_state state, char const* name, int64_t* variable);
/** @} */

/** Collective. Writes a checkpoint, whole or not at all, and returns when it is durable. */
int shardlib_save(shardlib_state state, char const* folder, void* stream);

/** Collective. Reads a checkpoint of any layout, a Hugging Face folder or a safetensors file. */
int shardlib_load(shardlib_state state, char const* path, void* stream);

/** Collective. Writes `folder`/model.safetensors, with whole tensors. */
int shardlib_export_weights(shardlib_state state, char const* folder, void* stream);

/** @{
 * Ends a handle. The object goes when nothing that was made from it is left. */
int shardlib_group_destroy(shardlib_group group);
int shardlib_tensor_destroy(shardlib_tensor tensor);
int shardlib_model_destroy(shardlib_model model);
int shardlib_fsdp_destroy(shardlib_fsdp fsdp);
int shardlib_optimizer_destroy(shardlib_optimizer optimizer);
int shardlib_state_destroy(shardlib_state state);
/** @} */

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-use-using, readability-identifier-naming) */

#endif
