/* Calls the functions that c.h first had, on two ranks. Its argument is a folder to write in. */

#include <shardlib/interop/c.h>

#include <stdio.h>
#include <stdlib.h>

#include "c_checks.h"

static DLTensor floats(float* data, int64_t* count) {
  return (DLTensor){
      .data = data, .device = {kDLCPU, 0}, .ndim = 1, .dtype = {kDLFloat, 32, 1}, .shape = count};
}

static void use_collectives(shardlib_group world, int rank) {
  int64_t one = 1;
  int64_t two = 2;
  float value = rank == 0 ? 3 : 5;
  float values[2];
  DLTensor const single = floats(&value, &one);
  DLTensor const pair = floats(values, &two);
  OK(shardlib_barrier(world, NULL));
  OK(shardlib_all_gather(world, &single, &pair, NULL));
  OK(shardlib_all_reduce(world, &pair, &pair, SHARDLIB_SUM, NULL));
  OK(shardlib_reduce_scatter(world, &pair, &single, SHARDLIB_MAX, NULL));
  CHECK(value == (rank == 0 ? 6 : 10));
  OK(shardlib_broadcast(world, &single, 1, NULL));
  OK(shardlib_group_synchronize(world, NULL));
  CHECK(value == 10);
}

/* A transport between two ranks, over another group of theirs. */
static int exchange(void* context, shardlib_message const* sends, size_t send_count,
                    shardlib_message const* receives, size_t receive_count, int64_t timeout_ms) {
  shardlib_group const* const below = context;
  int rank = 0;
  CHECK(timeout_ms == 60000);
  OK(shardlib_group_rank(*below, &rank));
  for (int sender = 0; sender < 2; ++sender) {
    shardlib_message const* const messages = sender == rank ? sends : receives;
    for (size_t i = 0; i < (sender == rank ? send_count : receive_count); ++i) {
      int64_t bytes = (int64_t)messages[i].bytes;
      DLTensor data = floats(messages[i].data, &bytes);
      data.dtype = (DLDataType){kDLUInt, 8, 1};
      CHECK(messages[i].peer == 1 - rank);
      OK(shardlib_broadcast(*below, &data, sender, NULL));
    }
  }
  return 0;
}

/* Hands out its bytes in turn, and counts the loans. */
typedef struct Pool {
  unsigned char* bytes;
  size_t used;
  int taken;
  int returned;
} Pool;

enum { pool_bytes = 1 << 26 };

static void* take(void* context, size_t bytes, void* stream) {
  Pool* const from = context;
  size_t const start = from->used + -(uintptr_t)(from->bytes + from->used) % 64;
  CHECK(stream == NULL && start + bytes <= pool_bytes);
  from->used = start + bytes;
  ++from->taken;
  return from->bytes + start;
}

static void give_back(void* context, void* data, size_t bytes, void* stream) {
  CHECK(data != NULL && bytes > 0 && stream == NULL);
  ++((Pool*)context)->returned;
}

static void use_groups(shardlib_group world, int rank) {
  Pool own = {.bytes = malloc(pool_bytes)};
  shardlib_allocator const allocator = {.context = &own, .allocate = take, .deallocate = give_back};
  shardlib_transport const transport = {
      .rank = rank, .size = 2, .context = &world, .exchange = exchange};
  shardlib_group_options const options = {
      .timeout_ms = 60000, .check_calls = 1, .allocator = allocator};
  shardlib_group custom;
  OK(shardlib_group_from_transport(&transport, &options, &custom));
  use_collectives(custom, rank);
  OK(shardlib_group_destroy(custom));
  CHECK(own.taken > 0 && own.returned == own.taken);
  free(own.bytes);

  shardlib_group reversed;
  OK(shardlib_group_split(world, 0, -rank, &reversed));
  use_collectives(reversed, 1 - rank);
  OK(shardlib_group_destroy(reversed));
}

static void use_tensors(shardlib_group world, int rank, shardlib_state state) {
  int64_t const shape = 4;
  int64_t offset = 0;
  shardlib_tensor chunked;
  DLManagedTensor* local = NULL;
  OK(shardlib_tensor_create(world, "chunked", SHARDLIB_FLOAT32, 1, &shape, 0, &chunked));
  OK(shardlib_tensor_to_dlpack(chunked, &offset, &local));
  CHECK(offset == 2 * rank);
  *(float*)local->dl_tensor.data = (float)(rank + 1);

  shardlib_tensor swapped;
  shardlib_tensor whole;
  offset = 2 - offset;
  OK(shardlib_tensor_from_dlpack(world, "swapped", 1, &shape, &offset, local, &swapped));
  OK(shardlib_tensor_create(world, "whole", SHARDLIB_FLOAT32, 1, &shape, SHARDLIB_REPLICATED,
                            &whole));
  OK(shardlib_tensor_reshard_into(swapped, whole));
  OK(shardlib_tensor_to_dlpack(whole, NULL, &local));
  float const* const values = local->dl_tensor.data;
  CHECK(values[0] == 2 && values[1] == 0 && values[2] == 1);
  local->deleter(local);

  OK(shardlib_state_add_tensor(state, chunked));
  OK(shardlib_tensor_destroy(chunked));
  OK(shardlib_tensor_destroy(swapped));
  OK(shardlib_tensor_destroy(whole));
}

enum { weight_id = 0, unused_id = 1, block = 1 };

static int counting_up(void* context, size_t id, int64_t first, int64_t count, float* values) {
  for (int64_t i = 0; i < count; ++i)
    values[i] = *(float*)context * (float)(id + 1) + (float)(first + i);
  return 0;
}

static shardlib_fsdp make_fsdp(shardlib_group world) {
  int64_t const shape[] = {2, 3};
  shardlib_model_add_options const normal = {
      .init = SHARDLIB_INIT_NORMAL, .first = 0, .second = 1, .role = SHARDLIB_TRAINED};
  shardlib_model model;
  size_t number = 0;
  OK(shardlib_model_create(&model));
  OK(shardlib_model_add(model, "h.weight", 2, shape, &normal, &number));
  OK(shardlib_model_add(model, "h.unused", 1, shape, NULL, &number));
  CHECK(number == unused_id);
  OK(shardlib_model_tie(model, "h.alias", weight_id));
  OK(shardlib_model_add_unit(model, "h", &number));
  CHECK(number == block);

  float start = 10;
  shardlib_fsdp_options const options = {.param_dtype = SHARDLIB_FLOAT32,
                                         .strategy = SHARDLIB_FULL_SHARD,
                                         .shard_ranks = 0,
                                         .limit_all_gathers = 1,
                                         .overwrites_gradients = 0,
                                         .gives_sums = 0,
                                         .seed = 1,
                                         .initial_values = counting_up,
                                         .context = &start};
  shardlib_fsdp fsdp;
  OK(shardlib_fsdp_create(world, model, &options, &fsdp));
  OK(shardlib_model_destroy(model));
  OK(shardlib_fsdp_unit_of(fsdp, weight_id, &number));
  CHECK(number == block);
  return fsdp;
}

static float second_element(shardlib_fsdp fsdp, size_t id) {
  void* data = NULL;
  DLManagedTensor* lent = NULL;
  OK(shardlib_fsdp_acquire(fsdp, block, SHARDLIB_FORWARD, NULL));
  OK(shardlib_fsdp_weights(fsdp, id, &data));
  OK(shardlib_fsdp_weights_to_dlpack(fsdp, id, &lent));
  CHECK(lent->dl_tensor.data == data);
  float const value = ((float const*)data)[1];
  lent->deleter(lent);
  OK(shardlib_fsdp_release(fsdp, block, NULL));
  return value;
}

/* Rank 0 gives the weight's second element a gradient of 4, and rank 1 has no data. */
static void run_backward(shardlib_fsdp fsdp, int rank) {
  if (rank == 1) {
    OK(shardlib_fsdp_idle(fsdp, SHARDLIB_BACKWARD, NULL));
    return;
  }
  float const loss = 7;
  void* data = NULL;
  DLManagedTensor* lent = NULL;
  OK(shardlib_fsdp_begin_backward_pass(fsdp, 3, &loss, NULL));
  OK(shardlib_fsdp_acquire(fsdp, block, SHARDLIB_BACKWARD, NULL));
  OK(shardlib_fsdp_acquire_gradients(fsdp, block, NULL));
  OK(shardlib_fsdp_gradient(fsdp, weight_id, &data));
  OK(shardlib_fsdp_gradient_to_dlpack(fsdp, weight_id, &lent));
  CHECK(lent->dl_tensor.data == data);
  ((float*)data)[1] = 4;
  lent->deleter(lent);
  OK(shardlib_fsdp_mark_unused(fsdp, unused_id, NULL));
  OK(shardlib_fsdp_release(fsdp, block, NULL));
  OK(shardlib_fsdp_finish_backward(fsdp, block, NULL));
}

static void train(shardlib_group world, int rank, shardlib_state state, char const* folder) {
  shardlib_fsdp const fsdp = make_fsdp(world);
  shardlib_optimizer_options options = shardlib_optimizer_defaults(SHARDLIB_ADAMW);
  CHECK(options.lr == 1e-3 && options.beta1 == 0.9 && options.beta2 == 0.999 &&
        options.eps == 1e-8);
  options.weight_decay = 0.5;
  shardlib_optimizer optimizer;
  OK(shardlib_optimizer_create(fsdp, &options, &optimizer));
  OK(shardlib_optimizer_set_lr(optimizer, 1, NULL));

  char path[4096];
  int64_t step = 5;
  snprintf(path, sizeof path, "%s/saved", folder);
  OK(shardlib_state_add_fsdp(state, fsdp));
  OK(shardlib_state_add_optimizer(state, optimizer));
  OK(shardlib_state_add_integer(state, "step", &step));
  OK(shardlib_save(state, path, NULL));

  shardlib_step_report report;
  run_backward(fsdp, rank);
  OK(shardlib_discard(optimizer, NULL));
  run_backward(fsdp, rank);
  OK(shardlib_step(optimizer, 1, NULL, &report));
  CHECK(report.updates == 1 && report.loss == 7 && report.grad_norm == 4 && !report.skipped);
  CHECK(is_about(second_element(fsdp, weight_id), 11 * 0.5 - 1));
  CHECK(second_element(fsdp, unused_id) == 21);

  step = 6;
  OK(shardlib_load(state, path, NULL));
  CHECK(step == 5 && second_element(fsdp, weight_id) == 11);
  snprintf(path, sizeof path, "%s/exported", folder);
  OK(shardlib_export_weights(state, path, NULL));
  OK(shardlib_state_destroy(state));
  OK(shardlib_optimizer_destroy(optimizer));
  OK(shardlib_fsdp_destroy(fsdp));
}

static int run_rank(shardlib_group world, void* folder) {
  int rank = 0;
  shardlib_state state;
  OK(shardlib_group_rank(world, &rank));
  OK(shardlib_state_create(world, &state));
  use_groups(world, rank);
  use_tensors(world, rank, state);
  train(world, rank, state, folder);
  return 0;
}

int main(int argc, char** argv) {
  CHECK(argc == 2);
  OK(shardlib_launch(2, NULL, run_rank, argv[1]));

  shardlib_group alone;
  int size = 0;
  OK(shardlib_group_connect(NULL, &alone));
  OK(shardlib_group_size(alone, &size));
  CHECK(size == 1);
  OK(shardlib_group_destroy(alone));
  CHECK(shardlib_group_borrow(NULL, NULL, &alone) == SHARDLIB_ERROR_USAGE);
  CHECK(shardlib_last_error()[0] != '\0');
  return 0;
}
