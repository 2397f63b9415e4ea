/** @file
 * Groups of ranks, and their collectives. A part of c.h.
 */
#ifndef SHARDLIB_INTEROP_C_API_GROUPS_H
#define SHARDLIB_INTEROP_C_API_GROUPS_H

#include <shardlib/interop/c_api/common.h>

/* NOLINTBEGIN(modernize-use-using, readability-identifier-naming) */
#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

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
  /** For shardlib_launch on CPUs. With SHARDLIB_OFF ranks copy every byte, as on a network, and
   * never read each other's memory in place. */
  int64_t zero_copy;
  /** For shardlib_group_connect on GPUs. Unless it is zero, this rank takes the GPU `device`, and
   * not that of its local rank. */
  int has_device;
  int device; /**< As CUDA numbers those that this process sees. */
  /** On GPUs. Unless it is zero, new communicators are blocking: NCCL starts no thread for each
   * call, but a rank that is stuck in one returns no error, and the watchdog ends its process. */
  int64_t blocking;
  uint64_t reserved[5]; /**< Zero. Later versions put new fields here. */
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

/** The same ranks, for models whose reductions and updates use so many of this rank's threads. It
 * is not collective, and changes nothing on a GPU. */
int shardlib_group_with_threads(shardlib_group group, int threads, shardlib_group* result);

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

/** Collective. Gives every rank all ranks' `bytes` of host memory, in rank order, and returns when
 * they are there. It is for small notes, on any placement. `what` names the call in errors. */
int shardlib_host_all_gather(shardlib_group group, char const* what, void const* own, size_t bytes,
                             void* all);

/** Ends a handle. The object goes when nothing that was made from it is left. */
int shardlib_group_destroy(shardlib_group group);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-use-using, readability-identifier-naming) */

#endif
