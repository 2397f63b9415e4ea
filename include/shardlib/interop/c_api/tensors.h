/** @file
 * Sharded tensors. A part of c.h.
 */
#ifndef SHARDLIB_INTEROP_C_API_TENSORS_H
#define SHARDLIB_INTEROP_C_API_TENSORS_H

#include <shardlib/interop/c_api/groups.h>

/* NOLINTBEGIN(modernize-use-using, readability-identifier-naming) */
#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/** A tensor of which each rank holds one box. */
typedef struct shardlib_tensor {
  uint64_t id; /**< Opaque. */
} shardlib_tensor;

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

/** Ends a handle. The object goes when nothing that was made from it is left. */
int shardlib_tensor_destroy(shardlib_tensor tensor);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-use-using, readability-identifier-naming) */

#endif
