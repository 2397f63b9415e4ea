/** @file
 * Embedding tables, their plans and their lookups. A part of c.h.
 */
#ifndef SHARDLIB_INTEROP_C_API_TABLES_H
#define SHARDLIB_INTEROP_C_API_TABLES_H

#include <shardlib/interop/c_api/fsdp.h>

/* NOLINTBEGIN(modernize-use-using, readability-identifier-naming) */
#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/** How the rows of a bag become its output. See shardlib::Pooling. */
enum shardlib_pooling { SHARDLIB_POOL_SUM = 0, SHARDLIB_POOL_MEAN = 1, SHARDLIB_POOL_NONE = 2 };

/** The ways to cut a table, as bits. See shardlib::TableSharding. */
enum shardlib_table_sharding {
  SHARDLIB_DATA_PARALLEL = 1,
  SHARDLIB_TABLE_WISE = 2,
  SHARDLIB_ROW_WISE = 4,
  SHARDLIB_COLUMN_WISE = 8,
  SHARDLIB_TABLE_ROW_WISE = 16,
  SHARDLIB_TABLE_COLUMN_WISE = 32,
  SHARDLIB_GRID = 64
};

/** Where the rows of a table may live, as bits. See shardlib::TableHome. */
enum shardlib_table_home {
  SHARDLIB_HOME_MEMORY = 1,
  SHARDLIB_HOME_HOST = 2,
  SHARDLIB_HOME_FILE = 4
};

/** The rules that update rows, which are those of shardlib::rows. */
enum shardlib_row_rule {
  SHARDLIB_ROWS_ROWWISE_ADAGRAD = 0,
  SHARDLIB_ROWS_ADAGRAD = 1,
  SHARDLIB_ROWS_SGD = 2,
  SHARDLIB_ROWS_ADAM = 3
};

/** How rows are encoded while they travel. See shardlib::Wire. */
enum shardlib_wire {
  SHARDLIB_WIRE_FP32 = 0,
  SHARDLIB_WIRE_FP16 = 1,
  SHARDLIB_WIRE_BF16 = 2,
  SHARDLIB_WIRE_FP8 = 3,
  SHARDLIB_WIRE_FP8_ROWWISE = 4,
  SHARDLIB_WIRE_INT8 = 5,
  SHARDLIB_WIRE_MX4 = 6
};

/** The declaration of one table. The fields from `shardings` to `cache_rows` are only for the
 * planner. */
typedef struct shardlib_table {
  char const* name;            /**< Required. It is the table's key in a checkpoint. */
  int64_t rows;                /**< Required. Ids run from 0 to `rows` - 1. */
  int64_t width;               /**< Required. The elements in a row. */
  int dtype;                   /**< float32, bfloat16 or float16. */
  int pooling;                 /**< A shardlib_pooling, for all its features. */
  char const* const* features; /**< The keys that look it up. By default, its name. */
  size_t feature_count;        /**< The length of `features`. */
  /** SHARDLIB_INIT_UNIFORM or SHARDLIB_INIT_NORMAL. By default it starts uniform within the square
   * root of 1 / `rows`. */
  int64_t init;
  double first;  /**< The lower bound or the mean. */
  double second; /**< The upper bound or the standard deviation. */
  /** The shardlib_table_sharding bits that may be chosen. By default, all but the last two. */
  int shardings;
  int rule;              /**< The shardlib_row_rule whose state needs room. */
  double ids_per_bag;    /**< The mean length of a bag. The default is 1. */
  int64_t min_partition; /**< The least width of a block of columns. The default is 128. */
  int64_t is_weighted;   /**< Whether ids will come with weights. */
  /** If set, each feature's bags in one rank's micro-batch, in place of the planner's number. */
  int64_t const* batch_sizes;
  /** The shardlib_table_home bits that may be chosen. By default all, and memory if it fits. */
  int64_t homes;
  /** The rows that each block caches outside memory. The default is a tenth, as far as that fits.
   * With SHARDLIB_OFF, only those that a step needs. */
  int64_t cache_rows;
  int64_t open_ids;     /**< It takes any 64-bit id, and `rows` is the most that it holds. */
  uint64_t reserved[4]; /**< Zero. Later versions put new fields here. */
} shardlib_table;

/** The machines and the batches to plan for. See shardlib::PlannerOptions. */
typedef struct shardlib_planner_options {
  int ranks;          /**< The default is 1. A group's own size counts instead. */
  int ranks_per_host; /**< By default all ranks, or those that a group finds on a host. */
  int64_t on_gpu; /**< Whether tables are in a GPU's memory. A group's own place counts instead. */
  int64_t micro_batch;   /**< The samples in one rank's micro-batch. The default is 512. */
  int64_t accumulation;  /**< One rank's micro-batches in a step. The default is 1. */
  uint64_t memory_bytes; /**< One rank's memory. For a group, the default is what is free now. */
  uint64_t dense_bytes; /**< What a dense model takes of that. Free memory leaves it out already. */
  double reservation;   /**< The fraction left for activations: 0.15, or none with SHARDLIB_OFF. */
  int forward_wire;     /**< A shardlib_wire, for looked-up rows. */
  int backward_wire;    /**< A shardlib_wire, for their gradients. */
  float forward_scale;  /**< It multiplies rows while they travel. The default is 1. */
  float backward_scale; /**< The same for gradients. */
  /** One rank's host memory behind a GPU, or none with SHARDLIB_OFF. For a group, the default is
   * its share of what is free now. */
  uint64_t host_memory_bytes;
  uint64_t offloaded_bytes; /**< What an offloaded dense model takes of that. */
  /** One CPU rank's disk. By default none, or its share of what is free in a group's `folder`. */
  uint64_t disk_bytes;
  uint64_t reserved[5]; /**< Zero. Later versions put new fields here. */
} shardlib_planner_options;

/** Where each table lies, and how its rows travel. Nothing about it is collective. */
typedef struct shardlib_plan {
  uint64_t id; /**< Opaque. */
} shardlib_plan;

/** Plans `count` tables. It needs no ranks. */
int shardlib_plan_tables(shardlib_table const* tables, size_t count,
                         shardlib_planner_options const* options, shardlib_plan* plan);

/** @{
 * A plan as a JSON file, which may also be written by hand. Save it on one rank. */
int shardlib_plan_load(char const* path, shardlib_plan* plan);
int shardlib_plan_save(shardlib_plan plan, char const* path);
/** @} */

/** Draws the plan for people to read. The text lasts as long as the plan. */
int shardlib_plan_describe(shardlib_plan plan, char const** text);

/** Embedding tables that are spread over a group. */
typedef struct shardlib_tables {
  uint64_t id; /**< Opaque. */
} shardlib_tables;

/** Every rank gives the same. See shardlib::MaybeShardOptions. */
typedef struct shardlib_tables_options {
  shardlib_plan plan; /**< A ready plan. Without one, the tables are planned for the group. */
  shardlib_planner_options planner; /**< What to plan for. */
  int64_t capacity;                 /**< The most ids in one rank's lookup. The default is 2^24. */
  uint64_t seed;                    /**< Keys the first values and the rounding. */
  /** The engine gives sums, not means. Beside a model that gives sums, say 1 or SHARDLIB_OFF. */
  int64_t gives_sums;
  char const* folder;   /**< If set, CPU ranks keep the tables that do not fit in files there. */
  uint64_t reserved[7]; /**< Zero. Later versions put new fields here. */
} shardlib_tables_options;

/** Collective. Plans `count` tables if need be, and each rank allocates its own blocks. */
int shardlib_tables_create(shardlib_group group, shardlib_table const* declared, size_t count,
                           shardlib_tables_options const* options, shardlib_tables* tables);

/** Gives a copy of the plan that the tables follow. */
int shardlib_tables_plan(shardlib_tables tables, shardlib_plan* plan);

/** What the caches of a table have done, on all ranks. See shardlib::CacheReport. */
typedef struct shardlib_cache_report {
  int64_t ids;          /**< The ids that were asked for. */
  int64_t misses;       /**< The rows that had to be fetched for them. */
  int64_t rows;         /**< The rows that the caches have room for now. */
  uint64_t reserved[4]; /**< Zero. Later versions put new fields here. */
} shardlib_cache_report;

/** What has happened to a table with open ids, on all ranks. See shardlib::IdCounts. */
typedef struct shardlib_id_counts {
  int64_t held;         /**< The ids that have a row now. */
  int64_t hits;         /**< The ids that a lookup for training found. */
  int64_t admissions;   /**< Those that it did not find, and so gave a row. */
  int64_t evictions;    /**< The ids whose rows were given away. */
  int64_t misses;       /**< The ids that a lookup for evaluation did not find. */
  uint64_t reserved[4]; /**< Zero. Later versions put new fields here. */
} shardlib_id_counts;

/** @{
 * Collective. Those counts, for the table of that name. The host waits for them. */
int shardlib_tables_cache_report(shardlib_tables tables, char const* table,
                                 shardlib_cache_report* report);
int shardlib_tables_id_counts(shardlib_tables tables, char const* table,
                              shardlib_id_counts* counts);
/** @} */

/** Collective. Gives the weight and the optional loss of the next micro-batch, as for a model. It
 * covers the backward of so many `lookups`. Without it, each of those weighs 1. */
int shardlib_tables_begin_backward_pass(shardlib_tables tables, float weight, float const* loss,
                                        int lookups, void* stream);

/** @{
 * Collective. This rank's blocks of the tables, as for a model's shards. Those of a table with a
 * cache lie in its home. After all blocks come the ids and the counts of any open tables. */
int shardlib_tables_begin_access(shardlib_tables tables, void* stream,
                                 shardlib_shard const** shards, size_t* count);
int shardlib_tables_end_write(shardlib_tables tables, void* stream);
/** @} */

/** Lends a block, in one dimension, for a framework that updates it by itself. `block` counts those
 * of shardlib_tables_begin_access, and `shard` gets where it lies. The address never changes.
 * A block whose home is the host's memory is lent as a CPU's tensor. */
int shardlib_tables_shard_to_dlpack(shardlib_tables tables, size_t block, shardlib_shard* shard,
                                    DLManagedTensor** tensor);

/** Keeps all the tables' gradients for the caller, from now on, in place of an optimizer. It does
 * not communicate, but every rank must call it. It refuses open ids, whose rows change hands. */
int shardlib_tables_keep_gradients(shardlib_tables tables);

/** @{
 * After shardlib_tables_begin_access: how many rows of a block have a gradient, and a copy of that.
 * `rows` is int64, and gets them in rising order, counted from the block's first. `gradient` is
 * float32, with a row for each: the sum, over micro-batches, of weight times mean gradient. */
int shardlib_tables_count_touched_rows(shardlib_tables tables, size_t block, int64_t* count);
int shardlib_tables_copy_gradient(shardlib_tables tables, size_t block, DLTensor const* rows,
                                  DLTensor const* gradient, void* stream);
/** @} */

/** Collective. Drops the gradients, once `stream` has read them. */
int shardlib_tables_clear_gradients(shardlib_tables tables, void* stream);

/** One micro-batch on its way through the tables. Reuse it, since it keeps its memory. */
typedef struct shardlib_lookup {
  uint64_t id; /**< Opaque. */
} shardlib_lookup;

/** One rank's ids: a bag for each key and sample. Each of `lengths`, `offsets`, `ids` and `weights`
 * is in the host's memory or the GPU's. See shardlib::KeyedJagged. */
typedef struct shardlib_bags {
  char const* const* keys; /**< Every feature, in any order. */
  size_t key_count;        /**< The length of `keys`. Zero means that this rank has no data. */
  size_t samples;          /**< How many bags each key has. Ranks may differ in it. */
  int64_t const* lengths;  /**< The length of each bag, key by key. Give these or `offsets`. */
  int64_t const* offsets;  /**< Where each bag starts, and then `id_count`. */
  int64_t const* ids;      /**< The ids of all bags, end to end. */
  size_t id_count;         /**< The length of `ids`. */
  float const* weights;    /**< If set, one for each id, by which its row is multiplied. */
  /** If set, how many bags each key has, in host memory. Leave `samples` zero then. */
  int64_t const* batch_sizes;
  uint64_t reserved[3]; /**< Zero. Later versions put new fields here. */
} shardlib_bags;

/** A matrix in the device's memory, which lasts until its lookup next sends ids. */
typedef struct shardlib_rows {
  float* data;   /**< The first row. An output must not be written. */
  int64_t rows;  /**< One for each sample, or for each id of a feature that is not pooled. */
  int64_t width; /**< The elements in a row. */
  int64_t pitch; /**< The elements from the start of one row to the start of the next. */
} shardlib_rows;

/** Every rank gives the same. See shardlib::LookupOptions. */
typedef struct shardlib_lookup_options {
  int64_t evaluation;   /**< Tables with open ids admit nothing for it. */
  uint64_t reserved[8]; /**< Zero. Later versions put new fields here. */
} shardlib_lookup_options;

/** @{
 * They are not collective. */
int shardlib_lookup_create(shardlib_tables tables, shardlib_lookup* lookup);
int shardlib_lookup_create_with(shardlib_tables tables, shardlib_lookup_options const* options,
                                shardlib_lookup* lookup);
/** @} */

/** Collective. Looks the bags up, for work on `stream`. A rank with no data passes null, and still
 * calls shardlib_lookup_backward. Bad bags on any rank are an error on all. */
int shardlib_lookup_forward(shardlib_lookup lookup, shardlib_bags const* bags, void* stream);

/** @{
 * The three phases of shardlib_lookup_forward, of which the first and the last are collective. With
 * two lookups, the next batch's ids travel while this one computes. Bags in a GPU's memory are
 * sent after the `stream` that writes them. */
int shardlib_lookup_send_ids(shardlib_lookup lookup, shardlib_bags const* bags);
int shardlib_lookup_send_ids_after(shardlib_lookup lookup, shardlib_bags const* bags, void* stream);
int shardlib_lookup_look_up(shardlib_lookup lookup);
int shardlib_lookup_return_rows(shardlib_lookup lookup, void* stream);
/** @} */

/** Lends memory for the gradient of the output, zeroed on `stream`. It is not collective. */
int shardlib_lookup_acquire_gradients(shardlib_lookup lookup, void* stream);

/** @{
 * One feature's part of the output, or of its gradient. With a null `feature`, all the pooled ones
 * side by side, in the order in which they were declared, unless they differ in their batch sizes.
 */
int shardlib_lookup_output(shardlib_lookup lookup, char const* feature, shardlib_rows* rows);
int shardlib_lookup_gradient(shardlib_lookup lookup, char const* feature, shardlib_rows* rows);
/** @} */

/** @{
 * The same for all the pooled features, as a matrix that lasts until the lookup next sends ids. */
int shardlib_lookup_output_to_dlpack(shardlib_lookup lookup, DLManagedTensor** tensor);
int shardlib_lookup_gradient_to_dlpack(shardlib_lookup lookup, DLManagedTensor** tensor);
/** @} */

/** Collective. Sends the gradients to the owners of their rows, where they wait for the step. */
int shardlib_lookup_backward(shardlib_lookup lookup, void* stream);

/** @{
 * Ends a handle. The object goes when nothing that was made from it is left. */
int shardlib_plan_destroy(shardlib_plan plan);
int shardlib_tables_destroy(shardlib_tables tables);
int shardlib_lookup_destroy(shardlib_lookup lookup);
/** @} */

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-use-using, readability-identifier-naming) */

#endif
