/** @file
 * What activations need along one axis of a mesh. A part of c.h.
 *
 * The tensors of these calls are contiguous and on the group's device, and stay valid until the
 * stream has passed the call. Only their counts of elements matter, and not their shapes.
 */
#ifndef SHARDLIB_INTEROP_C_API_ACTIVATIONS_H
#define SHARDLIB_INTEROP_C_API_ACTIVATIONS_H

#include <shardlib/interop/c_api/groups.h>

/* NOLINTBEGIN(modernize-use-using, readability-identifier-naming) */
#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/** Moves activations between layouts, and keeps the scratch for that. */
typedef struct shardlib_redistributor {
  uint64_t id; /**< Opaque. */
} shardlib_redistributor;

/** How an activation lies on the ranks of one axis. There is no default, so none is zero. */
enum shardlib_activation_layout {
  SHARDLIB_ACTIVATION_REPLICATED = 1, /**< Every rank holds all of it. */
  SHARDLIB_ACTIVATION_SPLIT = 2,      /**< Each holds a shardlib_even_share of one dimension. */
  SHARDLIB_ACTIVATION_PARTIAL = 3     /**< Every rank holds an addend. */
};

/** One change of an activation's layout. Every rank gives the same. */
typedef struct shardlib_redistribution {
  int64_t const* shape; /**< The extents of the whole activation. */
  int ndim;             /**< The length of `shape`. */
  int from;             /**< The input's shardlib_activation_layout. */
  int from_dim;         /**< The dimension that it splits, or else zero. */
  int to;               /**< The output's shardlib_activation_layout. */
  int to_dim;           /**< The dimension that it splits, or else zero. */
  int accumulate;       /**< From partial: add to what the output holds. */
  uint64_t reserved[4]; /**< Zero. Later versions put new fields here. */
} shardlib_redistribution;

/** For the ranks of one axis. It is not collective. */
int shardlib_redistributor_create(shardlib_group group, shardlib_redistributor* redistributor);

/** Collective. It takes float32, bfloat16 and float16, which from partial may be mixed, and
 * float64, int32 and int64. See shardlib::Redistributor for working in place. */
int shardlib_redistribute(shardlib_redistributor redistributor, DLTensor const* input,
                          DLTensor const* output, shardlib_redistribution const* move,
                          void* stream);

/** A vocabulary whose ids are shared out over the ranks. See shardlib::SplitVocabulary. In the
 * calls that use one, ids are int32 or int64, and all else is float32, bfloat16 or float16. */
typedef struct shardlib_vocabulary {
  int64_t size;       /**< The ids are from 0 up to this. */
  int64_t max_tokens; /**< The most that one call takes. */
  /** This rank's first id and its count of them, padding included. Null is an even share. */
  int64_t const* share;
  uint64_t reserved[4]; /**< Zero. Later versions put new fields here. */
} shardlib_vocabulary;

/** Looks tokens up in a table that is split by rows. */
typedef struct shardlib_split_lookup {
  uint64_t id; /**< Opaque. */
} shardlib_split_lookup;

/** Collective. The row of `padding_id` gets no gradient, and null is none. */
int shardlib_split_lookup_create(shardlib_group group, shardlib_vocabulary const* vocabulary,
                                 int64_t width, int64_t const* padding_id,
                                 shardlib_split_lookup* lookup);

/** `table` is this rank's rows. Other ranks' ids give zeros, so the output is partial. */
int shardlib_split_lookup_forward(shardlib_split_lookup lookup, DLTensor const* table,
                                  DLTensor const* ids, DLTensor const* output, void* stream);

/** Overwrites the gradient of this rank's rows, or with `accumulate` adds to it. */
int shardlib_split_lookup_backward(shardlib_split_lookup lookup, DLTensor const* ids,
                                   DLTensor const* output_gradient, DLTensor const* table_gradient,
                                   int accumulate, void* stream);

/** The cross-entropy of logits that are split by vocabulary. It remembers one forward. */
typedef struct shardlib_cross_entropy {
  uint64_t id; /**< Opaque. */
} shardlib_cross_entropy;

/** Collective. `pitch` is the elements from one token's logits to the next's, or zero for this
 * rank's share. `ignored` is the target of tokens that have no loss, and null is -100. */
int shardlib_cross_entropy_create(shardlib_group group, shardlib_vocabulary const* vocabulary,
                                  int64_t pitch, int64_t const* ignored,
                                  shardlib_cross_entropy* loss);

/** Collective. `mean` is on the group's device, and `losses` has a float32 for each token. Either
 * may be null. */
int shardlib_cross_entropy_forward(shardlib_cross_entropy loss, DLTensor const* logits,
                                   DLTensor const* targets, float* mean, DLTensor const* losses,
                                   void* stream);

/** Writes the gradient of the last forward's logits, perhaps over them. `scale` is a factor on the
 * group's device, and null is 1. `loss_gradients` has a float32 for each token, and null gives the
 * gradient of the mean. */
int shardlib_cross_entropy_backward(shardlib_cross_entropy loss, DLTensor const* logits,
                                    DLTensor const* gradient, float const* scale,
                                    DLTensor const* loss_gradients, void* stream);

/** Names a sequence of random values, as shardlib::RandomKey{seed, name} does after its forks. */
typedef struct shardlib_random_key {
  uint64_t seed;        /**< The run's. */
  char const* name;     /**< What the values are for. Null is "". */
  int64_t const* forks; /**< A step and a micro-batch, say, and never a rank. */
  size_t fork_count;    /**< The length of `forks`. */
  uint64_t reserved[4]; /**< Zero. Later versions put new fields here. */
} shardlib_random_key;

/** Draws tokens from logits that are split by vocabulary. */
typedef struct shardlib_split_sampler {
  uint64_t id; /**< Opaque. */
} shardlib_split_sampler;

/** Collective. */
int shardlib_split_sampler_create(shardlib_group group, shardlib_vocabulary const* vocabulary,
                                  shardlib_split_sampler* sampler);

/** Collective. Writes an id for each row of `logits`, whose `pitch` is as a cross-entropy's. At a
 * temperature of zero the largest logit wins, and `key` may be null. */
int shardlib_split_sampler_draw(shardlib_split_sampler sampler, DLTensor const* logits,
                                int64_t pitch, DLTensor const* ids, float temperature,
                                shardlib_random_key const* key, void* stream);

/** Fills a float32 tensor with values in [0, 1), each of which depends only on the key and on its
 * position in the whole activation of that `shape`. The tensor is the run of dimension `dim` that
 * has `count` positions from `first`. It is not collective. */
int shardlib_activation_uniform(shardlib_group group, shardlib_random_key const* key, int ndim,
                                int64_t const* shape, int dim, int64_t first, int64_t count,
                                DLTensor const* values, void* stream);

/** @{
 * Ends a handle. */
int shardlib_redistributor_destroy(shardlib_redistributor redistributor);
int shardlib_split_lookup_destroy(shardlib_split_lookup lookup);
int shardlib_cross_entropy_destroy(shardlib_cross_entropy loss);
int shardlib_split_sampler_destroy(shardlib_split_sampler sampler);
/** @} */

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-use-using, readability-identifier-naming) */

#endif
