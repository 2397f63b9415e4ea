/* Trains tables from C, on four ranks. Its argument is a folder to write in. */

#include <string.h>

#include "c_checks.h"

#define REFUSED(call, cause) \
  CHECK((call) == SHARDLIB_ERROR_USAGE && strstr(shardlib_last_error(), cause) != NULL)

enum { width = 8 };

static char const* const keys[] = {"a", "b"};

typedef struct Made {
  shardlib_tables tables;
  shardlib_lookup lookup;
} Made;

/* A table of ones. */
static shardlib_table ones(void) {
  return (shardlib_table){.name = "t",
                          .rows = 11,
                          .width = width,
                          .features = keys,
                          .feature_count = 2,
                          .init = SHARDLIB_INIT_UNIFORM,
                          .first = 1,
                          .second = 1,
                          .min_partition = 4};
}

static Made make(shardlib_group world, shardlib_table table, shardlib_tables_options options,
                 char const* in_plan) {
  Made made;
  shardlib_plan plan;
  char const* text = NULL;
  options.planner.ranks_per_host = 2;
  OK(shardlib_tables_create(world, &table, 1, &options, &made.tables));
  OK(shardlib_lookup_create(made.tables, &made.lookup));
  OK(shardlib_tables_plan(made.tables, &plan));
  OK(shardlib_plan_describe(plan, &text));
  CHECK(strstr(text, in_plan) != NULL);
  OK(shardlib_plan_destroy(plan));
  return made;
}

static void destroy(Made made) {
  OK(shardlib_lookup_destroy(made.lookup));
  OK(shardlib_tables_destroy(made.tables));
}

/* Asks for `first` under one key, and for it and `second` in three bags of the other. Returns the
 * last element of `first`, less that of `second`. */
static float look_up(shardlib_lookup lookup, int64_t first, int64_t second) {
  int64_t const sizes[] = {1, 3};
  int64_t const lengths[] = {1, 1, 0, 1};
  int64_t const ids[] = {first, first, second};
  shardlib_bags const bags = {.keys = keys,
                              .key_count = 2,
                              .lengths = lengths,
                              .ids = ids,
                              .id_count = 3,
                              .batch_sizes = sizes};
  shardlib_rows a;
  shardlib_rows b;
  OK(shardlib_lookup_forward(lookup, &bags, NULL));
  REFUSED(shardlib_lookup_output(lookup, NULL, &a), "batch sizes");
  OK(shardlib_lookup_output(lookup, "a", &a));
  OK(shardlib_lookup_output(lookup, "b", &b));
  CHECK(a.rows == 1 && b.rows == 3 && b.data[b.pitch] == 0);
  return a.data[width - 1] - b.data[2 * b.pitch + width - 1];
}

/* Gives the last element of `first` a gradient of 1, steps, and returns what `look_up` then does.
 */
static float train(Made made, shardlib_optimizer optimizer, int64_t first, int64_t second) {
  shardlib_rows gradient;
  CHECK(look_up(made.lookup, first, second) == 0);
  OK(shardlib_lookup_acquire_gradients(made.lookup, NULL));
  OK(shardlib_lookup_gradient(made.lookup, "a", &gradient));
  gradient.data[width - 1] = 1;
  OK(shardlib_lookup_backward(made.lookup, NULL));
  OK(shardlib_step(optimizer, 0, NULL, NULL));
  OK(shardlib_optimizer_destroy(optimizer));
  return look_up(made.lookup, first, second);
}

/* Row-wise Adagrad divides by the root of the whole row's mean square, which is that of 1 / 8. */
static void check_adagrad(Made made, int64_t first, int64_t second) {
  shardlib_sparse_options const options = {.lr = 1};
  shardlib_optimizer optimizer;
  OK(shardlib_optimizer_create_sparse(made.tables, &options, &optimizer));
  CHECK(is_about(train(made, optimizer, first, second), -2.828427));
}

static void use_sharding(shardlib_group world, int sharding, char const* in_plan) {
  shardlib_table table = ones();
  table.shardings = sharding;
  Made const made = make(world, table, (shardlib_tables_options){0}, in_plan);
  check_adagrad(made, 10, 2);
  destroy(made);
}

static void use_a_file(shardlib_group world, char const* folder) {
  int64_t const sizes[] = {1, 3};
  shardlib_table table = ones();
  table.rows = 100000;
  table.batch_sizes = sizes;
  table.cache_rows = 50;
  shardlib_tables_options options = {.planner = {.memory_bytes = 400000}};
  shardlib_tables unmade;
  CHECK(shardlib_tables_create(world, &table, 1, &options, &unmade) ==
        SHARDLIB_ERROR_OUT_OF_MEMORY);
  CHECK(strstr(shardlib_last_error(), "a folder") != NULL);

  options.folder = folder;
  Made const made = make(world, table, options, "file, with 50 rows");
  shardlib_cache_report report;
  check_adagrad(made, 99999, 2);
  OK(shardlib_tables_cache_report(made.tables, "t", &report));
  CHECK(report.misses >= 2 && report.ids > report.misses && report.rows >= 50);
  destroy(made);
}

static void use_open_ids(shardlib_group world, int rank) {
  shardlib_table table = ones();
  table.open_ids = 1;
  Made const made = make(world, table, (shardlib_tables_options){0}, "t");
  REFUSED(shardlib_tables_keep_gradients(made.tables), "open ids");
  check_adagrad(made, INT64_MIN, INT64_MAX);

  shardlib_lookup_options const options = {.evaluation = 1};
  shardlib_lookup evaluation;
  shardlib_id_counts counts;
  OK(shardlib_lookup_create_with(made.tables, &options, &evaluation));
  look_up(evaluation, INT64_MIN, 77);
  REFUSED(shardlib_tables_id_counts(made.tables, rank == 1 ? NULL : "t", &counts), "is null");
  OK(shardlib_tables_id_counts(made.tables, "t", &counts));
  CHECK(counts.held == 2 && counts.admissions == 2 && counts.hits == 2 && counts.misses == 1);
  OK(shardlib_lookup_destroy(evaluation));
  destroy(made);
}

static void check_export(shardlib_group world, shardlib_tables tables, char const* folder) {
  char text[4096] = "";
  shardlib_state state;
  shardlib_state packed;
  OK(shardlib_state_create(world, &state));
  OK(shardlib_state_add_tables(state, tables));
  REFUSED(shardlib_state_quantized_rows(state, NULL, 4, &packed), "shardlib_row_format 4");
  OK(shardlib_state_quantized_rows(state, "t", SHARDLIB_FORMAT_INT4, &packed));
  snprintf(text, sizeof text, "%s/served", folder);
  OK(shardlib_export_weights(packed, text, NULL));
  OK(shardlib_state_destroy(packed));
  OK(shardlib_state_destroy(state));

  snprintf(text, sizeof text, "%s/served/model.safetensors", folder);
  FILE* const file = fopen(text, "rb");
  CHECK(file != NULL && fseek(file, 8, SEEK_SET) == 0);
  text[fread(text, 1, sizeof text - 1, file)] = '\0';
  fclose(file);
  /* A row is four bytes of values, and a scale and a bias of two each. */
  CHECK(strstr(text, "\"U8\"") != NULL && strstr(text, "[11,8]") != NULL);
}

/* The row goes from 1 to 0.5625, which MX4 rounds to 0.5 beside the other ones. */
static void use_narrow_rows(shardlib_group world, char const* folder) {
  shardlib_table table = ones();
  table.dtype = SHARDLIB_BFLOAT16;
  table.shardings = SHARDLIB_ROW_WISE;
  shardlib_tables_options const options = {.planner = {.forward_wire = SHARDLIB_WIRE_MX4}};
  Made const made = make(world, table, options, "mx4");
  shardlib_optimizer_options sgd = shardlib_optimizer_defaults(SHARDLIB_SGD);
  shardlib_optimizer optimizer;
  sgd.lr = 0.4375;
  OK(shardlib_optimizer_create_dense(made.tables, &sgd, &optimizer));
  CHECK(train(made, optimizer, 10, 2) == -0.5);
  check_export(world, made.tables, folder);

  shardlib_optimizer sparse;
  OK(shardlib_optimizer_create_sparse(made.tables, NULL, &sparse));
  REFUSED(shardlib_optimizer_create_dense(made.tables, &sgd, &optimizer), "an optimizer already");
  OK(shardlib_optimizer_destroy(sparse));
  destroy(made);
}

static int run_rank(shardlib_group world, void* folder) {
  int rank = 0;
  OK(shardlib_group_rank(world, &rank));
  use_sharding(world, SHARDLIB_GRID, "grid, 2 across");
  use_sharding(world, SHARDLIB_TABLE_COLUMN_WISE, "table_column_wise");
  use_a_file(world, folder);
  use_open_ids(world, rank);
  use_narrow_rows(world, folder);
  return 0;
}

int main(int argc, char** argv) {
  CHECK(argc == 2);
  OK(shardlib_launch(4, NULL, run_rank, argv[1]));
  return 0;
}
