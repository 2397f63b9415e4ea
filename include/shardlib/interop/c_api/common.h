/** @file
 * Errors, dtypes and shards. A part of c.h.
 */
#ifndef SHARDLIB_INTEROP_C_API_COMMON_H
#define SHARDLIB_INTEROP_C_API_COMMON_H

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

/* NOLINTBEGIN(modernize-use-using, readability-identifier-naming) */
#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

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

/** The cause and remedy of this thread's last error, or "". The text lasts until the thread's next
 * error or shardlib_ema_swapped_in. */
char const* shardlib_last_error(void);

/** Turns off an option that is on by default, since zero leaves an option at its default. */
#define SHARDLIB_OFF INT32_MIN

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

/** A piece of one tensor that this rank holds. See shardlib::Shard. */
typedef struct shardlib_shard {
  char const* name;       /**< The tensor's name. */
  int64_t const* shape;   /**< The whole tensor's extents. */
  int64_t const* offsets; /**< Where a box of the tensor starts, in each dimension. */
  int64_t const* sizes;   /**< The extents of that box. */
  int64_t first;          /**< The first row-major element of the box that is in this piece. */
  int64_t count;          /**< How many elements the piece has. It may be 0, or end in mid-row. */
  void* data;             /**< The address of element `first`. */
  int ndim;               /**< The length of `shape`, `offsets` and `sizes`. */
  int dtype;              /**< A shardlib_dtype. */
  int on_device;          /**< Whether `data` is in a GPU's memory, and not in the host's. */
  int primary;            /**< Zero on a replica, whose elements another rank counts. */
  uint64_t reserved[4];   /**< Zero. Later versions put new fields here. */
} shardlib_shard;

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-use-using, readability-identifier-naming) */

#endif
