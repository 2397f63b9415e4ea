/** @file
 * Transfers between the layouts of two states. A part of c.h.
 */
#ifndef SHARDLIB_INTEROP_C_API_TRANSFERS_H
#define SHARDLIB_INTEROP_C_API_TRANSFERS_H

#include <shardlib/interop/c_api/checkpoints.h>

/* NOLINTBEGIN(modernize-use-using, readability-identifier-naming) */
#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/** A copy of one state's tensors into another's, which is planned once and run many times. */
typedef struct shardlib_transfer {
  uint64_t id; /**< Opaque. */
} shardlib_transfer;

/** Collective over `group`, which has the ranks of both states' groups. A rank that has no part in
 * an end gives null for it. It takes the entries that the states have now. `staging_bytes` is the
 * most memory that a rank takes for values, or zero for the default. */
int shardlib_transfer_create(shardlib_group group, shardlib_state const* from,
                             shardlib_state const* to, size_t staging_bytes,
                             shardlib_transfer* transfer);

/** Collective. Copies the source's present values, in the order of the stream. */
int shardlib_transfer_run(shardlib_transfer transfer, void* stream);

/** Ends a handle. */
int shardlib_transfer_destroy(shardlib_transfer transfer);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-use-using, readability-identifier-naming) */

#endif
