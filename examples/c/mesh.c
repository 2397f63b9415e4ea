/* Trains y = W x on 2 data ranks by 2 tensor ranks, in C99. Each tensor rank has some rows of W. */

#include <shardlib/interop/c.h>

#include <stdio.h>

#include "common.h"

enum { rows = 7, columns = 2 };

/* One micro-batch, in which x is a unit vector and picks a column. Row i should give i. */
static int backward(shardlib_fsdp fsdp, size_t weight, shardlib_local_tensor const* local,
                    shardlib_group line, int column) {
  void* values;
  void* gradient;
  float errors[rows];
  float loss = 0;
  TRY(shardlib_fsdp_acquire(fsdp, 0, SHARDLIB_FORWARD, NULL));
  TRY(shardlib_fsdp_weights(fsdp, weight, &values));
  int64_t const own_rows = local->shape[0];
  for (int64_t i = 0; i < own_rows; ++i) {
    errors[i] = ((float*)values)[i * columns + column] - (float)(local->parts[0].offsets[0] + i);
    loss += errors[i] * errors[i] / rows;
  }

  /* Both ranks of a line give the loss of the whole micro-batch. */
  DLTensor const sum = {.data = &loss, .device = {kDLCPU, 0}, .dtype = {kDLFloat, 32, 1}};
  TRY(shardlib_all_reduce(line, &sum, &sum, SHARDLIB_SUM, NULL));
  TRY(shardlib_fsdp_begin_backward_pass(fsdp, 1, &loss, NULL));
  TRY(shardlib_fsdp_acquire_gradients(fsdp, 0, NULL));
  TRY(shardlib_fsdp_gradient(fsdp, weight, &gradient));
  for (int64_t i = 0; i < own_rows; ++i)
    ((float*)gradient)[i * columns + column] = 2 * errors[i] / rows;
  TRY(shardlib_fsdp_release(fsdp, 0, NULL));
  return shardlib_fsdp_finish_backward(fsdp, 0, NULL);
}

static int train(shardlib_group world, void* context) {
  (void)context;
  shardlib_model model;
  size_t weight;
  int64_t const shape[] = {rows, columns};
  TRY(shardlib_model_create(&model));
  TRY(shardlib_model_add(model, "weight", 2, shape, NULL, &weight));

  shardlib_mesh mesh;
  shardlib_fsdp fsdp;
  shardlib_local_tensor local;
  shardlib_mesh_axis const axes[] = {{"data", 2}, {"tensor", 2}};
  shardlib_layout const by_rows = {.axis = "tensor", .kind = SHARDLIB_LAYOUT_SPLIT, .dim = 0};
  TRY(shardlib_mesh_create(world, axes, 2, &mesh));
  TRY(shardlib_model_place(model, weight, &by_rows));
  TRY(shardlib_fsdp_create_on_mesh(mesh, model, NULL, &fsdp));
  TRY(shardlib_fsdp_local(fsdp, weight, &local));

  shardlib_group line;
  int rank, data_rank;
  TRY(shardlib_group_rank(world, &rank));
  TRY(shardlib_mesh_along(mesh, "tensor", &line));
  TRY(shardlib_mesh_coordinate(mesh, "data", &data_rank));

  shardlib_optimizer sgd;
  shardlib_optimizer_options options = shardlib_optimizer_defaults(SHARDLIB_SGD);
  options.lr = 2;
  TRY(shardlib_optimizer_create(fsdp, &options, &sgd));
  shardlib_step_report report;
  for (int step = 0; step < 30; ++step) {
    TRY(backward(fsdp, weight, &local, line, data_rank));
    TRY(shardlib_step(sgd, 0, NULL, &report));
  }
  if (rank == 0)
    printf("rank 0 has %d of %d rows, and the loss is %.3f\n", (int)local.shape[0], rows,
           report.loss);

  TRY(shardlib_optimizer_destroy(sgd));
  TRY(shardlib_group_destroy(line));
  TRY(shardlib_fsdp_destroy(fsdp));
  TRY(shardlib_mesh_destroy(mesh));
  return shardlib_model_destroy(model);
}

int main(void) { return exit_status(shardlib_launch(4, NULL, train, NULL)); }
