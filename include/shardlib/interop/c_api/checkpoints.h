/** @file
 * States, checkpoints, exports and run folders. A part of c.h.
 */
#ifndef SHARDLIB_INTEROP_C_API_CHECKPOINTS_H
#define SHARDLIB_INTEROP_C_API_CHECKPOINTS_H

#include <shardlib/interop/c_api/optimizers.h>
#include <shardlib/interop/c_api/tensors.h>

/* NOLINTBEGIN(modernize-use-using, readability-identifier-naming) */
#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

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
int shardlib_state_add_updater(shardlib_state state, shardlib_updater updater);
int shardlib_state_add_scaler(shardlib_state state, shardlib_scaler scaler);
int shardlib_state_add_ema(shardlib_state state, shardlib_ema ema);
int shardlib_state_add_tables(shardlib_state state, shardlib_tables tables);
int shardlib_state_add_tensor(shardlib_state state, shardlib_tensor tensor);
int shardlib_state_add_integer(shardlib_state state, char const* name, int64_t* variable);
int shardlib_state_add_double(shardlib_state state, char const* name, double* variable);
/** @} */

/** @{
 * Adds an array of your own, of any dtype, such as a buffer of integers. It is contiguous, on the
 * host or the group's device, and its memory must outlive the state. A replicated one is equal on
 * all ranks. A per-rank one may differ, and loads only on as many ranks as saved it. */
int shardlib_state_add_replicated(shardlib_state state, char const* name, DLTensor const* array);
int shardlib_state_add_per_rank(shardlib_state state, char const* name, DLTensor const* array);
/** @} */

/** Adds a tensor that you have sharded yourself, by this rank's piece of it. Null `offsets` and
 * `sizes` stand for the whole tensor, so that the piece is a run of its row-major elements. The
 * primary pieces hold each element once, and a replica equals its primary. `aliases` are the other
 * names of a tied tensor. Only the memory at `data` must outlive the state. */
int shardlib_state_add_shard(shardlib_state state, shardlib_shard const* shard,
                             char const* const* aliases, size_t alias_count);

/** Adds the entries that `other` has now. */
int shardlib_state_add_state(shardlib_state state, shardlib_state other);

/** Maps a name to another, or to null, which leaves that name out. The result is copied at once, so
 * it may point into `name` or into a buffer that the next call reuses. */
typedef char const* (*shardlib_rename)(void* context, char const* name);

/** How a state is written: see shardlib::ShardedView, LocalView and FullView. */
enum shardlib_view { SHARDLIB_SHARDED_VIEW = 0, SHARDLIB_LOCAL_VIEW = 1, SHARDLIB_FULL_VIEW = 2 };

/** A new state, of the tensors of `state` that `patterns` pick, and of all its variables. */
int shardlib_state_subset(shardlib_state state, char const* patterns, shardlib_state* result);

/** A new state, of the same entries with `prefix` before each name. No dot is added. */
int shardlib_state_prefixed(shardlib_state state, char const* prefix, shardlib_state* result);

/** A new state, of the same entries under other names. `context` must outlive it. */
int shardlib_state_renamed(shardlib_state state, shardlib_rename rename, void* context,
                           shardlib_state* result);

/** A new state, whose weights are saved or exported in `dtype`. Moments keep their own. */
int shardlib_state_cast_to(shardlib_state state, int dtype, shardlib_state* result);

/** A new state, of the same entries in a shardlib_view. */
int shardlib_state_viewed(shardlib_state state, int view, shardlib_state* result);

/** A new state, whose matrices that `patterns` pick are exported as block-scaled FP8, with a scale
 * for each tile of that many rows and columns. See shardlib::block_scaled. */
int shardlib_state_block_scaled(shardlib_state state, char const* patterns, int64_t tile_rows,
                                int64_t tile_columns, shardlib_state* result);

/** How a row is packed for serving. See shardlib::RowFormat. */
enum shardlib_row_format {
  SHARDLIB_FORMAT_INT8 = 0,
  SHARDLIB_FORMAT_INT4 = 1,
  SHARDLIB_FORMAT_TORCHREC_INT8 = 2,
  SHARDLIB_FORMAT_TORCHREC_INT4 = 3
};

/** A new state, whose matrices that `patterns` pick, or all if that is null, are exported in a
 * shardlib_row_format. See shardlib::quantized_rows. */
int shardlib_state_quantized_rows(shardlib_state state, char const* patterns, int format,
                                  shardlib_state* result);

/** As a size for shardlib_state_split: an equal share of what the other parts leave. */
enum { SHARDLIB_EQUAL_SHARE = -1 };

/** @{
 * The rules of shardlib::Listing, which map tensors as they are held to tensors as they are stored.
 * Each changes `state` itself, and applies to the entries that it has now. In their names,
 * `{capture}` and `*` match any text, and nothing else is special. They are not collective, and a
 * rule that does not fit is refused when the state is used. Null `sizes` give equal parts. */
int shardlib_state_rename(shardlib_state state, char const* name, char const* new_name);
int shardlib_state_split(shardlib_state state, char const* name, int dim, char const* const* parts,
                         int64_t const* sizes, size_t count);
int shardlib_state_join(shardlib_state state, char const* const* parts, size_t count, int dim,
                        char const* name);
int shardlib_state_unstack(shardlib_state state, char const* name, int dim, char const* parts);
int shardlib_state_stack(shardlib_state state, char const* parts, int dim, char const* name);
int shardlib_state_transpose(shardlib_state state, char const* name, int dim, int other_dim);
int shardlib_state_trim(shardlib_state state, char const* name, int dim, int64_t size);
int shardlib_state_pad(shardlib_state state, char const* name, int dim, int64_t size);
/** @} */

/** A small file to write beside the tensors, such as config.json. */
typedef struct shardlib_file {
  char const* name; /**< Its name within the folder. */
  void const* data; /**< Its contents. */
  size_t bytes;     /**< The length of `data`. */
} shardlib_file;

/** Every rank gives the same. See shardlib::SaveOptions. */
typedef struct shardlib_save_options {
  shardlib_file const* files; /**< Side files. */
  size_t file_count;          /**< The length of `files`. */
  size_t staging_bytes;       /**< About the most memory that a rank takes beside its state. */
  uint64_t reserved[8];       /**< Zero. Later versions put new fields here. */
} shardlib_save_options;

/** @{
 * Collective. Writes a checkpoint, whole or not at all, and returns when it is durable. */
int shardlib_save(shardlib_state state, char const* folder, void* stream);
int shardlib_save_with(shardlib_state state, char const* folder,
                       shardlib_save_options const* options, void* stream);
/** @} */

/** Every rank gives the same. See shardlib::LoadOptions. */
typedef struct shardlib_load_options {
  int strict;             /**< With SHARDLIB_OFF, missing and unexpected names are only reported. */
  int verify_first;       /**< Read everything twice, so that damage leaves the state unchanged. */
  shardlib_rename rename; /**< If set, it maps a stored name to the state's. */
  void* context;          /**< Passed to `rename`. */
  char const* drop; /**< Patterns to pass over, in the state and, after `rename`, in the files. */
  size_t staging_bytes; /**< About the most memory that a rank takes beside its state. */
  uint64_t reserved[8]; /**< Zero. Later versions put new fields here. */
} shardlib_load_options;

/** The names that did not match. They last until the state's next load, or its end. */
typedef struct shardlib_load_report {
  char const* const* missing;    /**< In the state, and left as they were. */
  size_t missing_count;          /**< The length of `missing`. */
  char const* const* unexpected; /**< Stored, and not loaded. */
  size_t unexpected_count;       /**< The length of `unexpected`. */
  uint64_t reserved[4];          /**< Zero. Later versions put new fields here. */
} shardlib_load_report;

/** @{
 * Collective. Reads a checkpoint of any layout, a Hugging Face folder or a safetensors file.
 * `report` may be null. */
int shardlib_load(shardlib_state state, char const* path, void* stream);
int shardlib_load_with(shardlib_state state, char const* path, shardlib_load_options const* options,
                       void* stream, shardlib_load_report* report);
/** @} */

/** Every rank gives the same. See shardlib::ExportOptions. */
typedef struct shardlib_export_options {
  /** If set, a model's folder or a checkpoint, whose config, tokenizer and the like are copied. */
  char const* files_from;
  shardlib_file const* files; /**< More side files. They replace copied ones of the same name. */
  size_t file_count;          /**< The length of `files`. */
  int aliases;              /**< Write a tied tensor under all its names, and not only the first. */
  int replaces_other_model; /**< Replace another model too, with its config and its tokenizer. */
  size_t staging_bytes;     /**< The most that one copy or one write moves. */
  uint64_t
      max_file_bytes;   /**< Past this, there are several files and an index. By default, 5 GB. */
  uint64_t reserved[7]; /**< Zero. Later versions put new fields here. */
} shardlib_export_options;

/** @{
 * Collective. Writes a Hugging Face folder, with whole tensors. For another dtype, export what
 * shardlib_state_cast_to gives. */
int shardlib_export_weights(shardlib_state state, char const* folder, void* stream);
int shardlib_export_weights_with(shardlib_state state, char const* folder,
                                 shardlib_export_options const* options, void* stream);
/** @} */

/** The checkpoints of one run, in folders called step-N. See shardlib::RunFolder. */
typedef struct shardlib_run {
  uint64_t id; /**< Opaque. */
} shardlib_run;

/** Which checkpoints a run keeps. By default, all. See shardlib::KeepOptions. */
typedef struct shardlib_run_options {
  int last;             /**< How many to keep, counting back from the one just saved. */
  int higher_is_better; /**< Of the number that `best_by` names. */
  char const* best_by;  /**< If set, a number in every save. Its best checkpoint is kept too. */
  uint64_t reserved[8]; /**< Zero. Later versions put new fields here. */
} shardlib_run_options;

/** Collective. Makes the folder if need be, and changes nothing in it. */
int shardlib_run_create(shardlib_group group, char const* folder,
                        shardlib_run_options const* options, shardlib_run* run);

/** @{
 * Collective. The highest step, or that with the best number. It is -1 if there is none. */
int shardlib_run_newest(shardlib_run run, int64_t* step);
int shardlib_run_best(shardlib_run run, int64_t* step);
/** @} */

/** Where a step's checkpoint is, to load it. The text lasts until the next such call on the run. */
int shardlib_run_path_of(shardlib_run run, int64_t step, char const** path);

/** @{
 * Collective. Saves, and only then deletes what need not be kept. The second copies the state to
 * host memory and returns, so call shardlib_run_wait before the job ends. */
int shardlib_run_save(shardlib_run run, int64_t step, shardlib_state state,
                      shardlib_save_options const* options, void* stream);
int shardlib_run_save_in_background(shardlib_run run, int64_t step, shardlib_state state,
                                    shardlib_save_options const* options, void* stream);
/** @} */

/** Collective. Returns when the last background save is published, or with what made it fail. */
int shardlib_run_wait(shardlib_run run);

/** Stored tensors, which need no ranks to read. See shardlib::TensorFiles. */
typedef struct shardlib_files {
  uint64_t id; /**< Opaque. */
} shardlib_files;

/** A whole tensor on disk. */
typedef struct shardlib_stored_tensor {
  char const* name;     /**< As the files have it. */
  int64_t const* shape; /**< Its extents. */
  int ndim;             /**< The length of `shape`. */
  int dtype;            /**< A shardlib_dtype. */
  uint64_t reserved[4]; /**< Zero. Later versions put new fields here. */
} shardlib_stored_tensor;

/** Opens whatever shardlib_load takes. */
int shardlib_files_open(char const* path, shardlib_files* files);

/** Lists the tensors in order of name. The list lasts as long as the handle. */
int shardlib_files_tensors(shardlib_files files, shardlib_stored_tensor const** tensors,
                           size_t* count);

/** Lists a checkpoint's values, or else the metadata of the files, as text in order of name. The
 * lists last as long as the handle. */
int shardlib_files_values(shardlib_files files, char const* const** names,
                          char const* const** texts, size_t* count);

/** Reads `count` row-major elements of a floating tensor, from `first`, into host memory. */
int shardlib_files_read(shardlib_files files, char const* name, int64_t first, int64_t count,
                        float* values);

/** @{
 * Ends a handle. The object goes when nothing that was made from it is left. */
int shardlib_state_destroy(shardlib_state state);
int shardlib_run_destroy(shardlib_run run);
int shardlib_files_destroy(shardlib_files files);
/** @} */

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-use-using, readability-identifier-naming) */

#endif
