/* An embedding table beside a dense model with an optimizer of its own, in C99. Each of 8 users has
 * a row of 4 numbers, and their sum plus a shared bias learns that user's rating. */

#include <shardlib/interop/c.h>

#include <stdio.h>

#include "common.h"

enum { ranks = 2, samples = 4, width = 4 };

/* The Lion optimizer. `gradient` is the mean over all ranks, already clipped. */
static void lion(void* rate, shardlib_parameter const* parameters, size_t count, int64_t update,
                 void* stream) {
  for (shardlib_parameter const* p = parameters; p < parameters + count; ++p) {
    for (int64_t i = 0; i < p->count; ++i) {
      float const direction = 0.9F * p->state[0][i] + 0.1F * p->gradient[i];
      p->weights[i] -= *(float*)rate * (float)((direction > 0) - (direction < 0));
      p->state[0][i] = 0.99F * p->state[0][i] + 0.01F * p->gradient[i];
    }
  }
  (void)update;
  (void)stream;
}

/* One rank's micro-batch: a bag of one user for each sample. */
static int backward(shardlib_fsdp fsdp, shardlib_lookup lookup, int rank) {
  char const* const key = "users";
  int64_t const lengths[samples] = {1, 1, 1, 1};
  int64_t ids[samples];
  for (int i = 0; i < samples; ++i) ids[i] = rank * samples + i;

  shardlib_bags const bags = {.keys = &key,
                              .key_count = 1,
                              .samples = samples,
                              .lengths = lengths,
                              .ids = ids,
                              .id_count = samples};
  shardlib_rows rows, gradient;
  TRY(shardlib_lookup_forward(lookup, &bags, NULL));
  TRY(shardlib_lookup_output(lookup, "users", &rows));
  TRY(shardlib_lookup_acquire_gradients(lookup, NULL));
  TRY(shardlib_lookup_gradient(lookup, "users", &gradient));

  void* bias;
  float loss = 0;
  float slope = 0;
  TRY(shardlib_fsdp_acquire(fsdp, 0, SHARDLIB_FORWARD, NULL));
  TRY(shardlib_fsdp_weights(fsdp, 0, &bias));
  for (int i = 0; i < samples; ++i) {
    float error = *(float const*)bias - (float)(ids[i] % 5);
    for (int k = 0; k < width; ++k) error += rows.data[i * rows.pitch + k];
    for (int k = 0; k < width; ++k) gradient.data[i * gradient.pitch + k] = 2 * error / samples;
    slope += 2 * error / samples;
    loss += error * error / samples;
  }
  TRY(shardlib_fsdp_release(fsdp, 0, NULL));

  TRY(shardlib_fsdp_begin_backward_pass(fsdp, 1, &loss, NULL));
  TRY(shardlib_fsdp_acquire_gradients(fsdp, 0, NULL));
  TRY(shardlib_fsdp_gradient(fsdp, 0, &bias));
  *(float*)bias = slope;
  TRY(shardlib_fsdp_finish_backward(fsdp, 0, NULL));
  return shardlib_lookup_backward(lookup, NULL);
}

static int train(shardlib_group world, void* rate) {
  int rank;
  size_t id;
  shardlib_model model;
  shardlib_fsdp fsdp;
  TRY(shardlib_group_rank(world, &rank));
  TRY(shardlib_model_create(&model));
  TRY(shardlib_model_add(model, "bias", 0, NULL, NULL, &id));
  TRY(shardlib_fsdp_create(world, model, NULL, &fsdp));

  char const* const moment = "exp_avg";
  shardlib_updater_options const options = {
      .state_names = &moment, .state_count = 1, .clip = {.max_norm = 1}};
  shardlib_updater updater;
  TRY(shardlib_updater_create(fsdp, &options, &updater));

  shardlib_table const users = {.name = "users", .rows = 8, .width = width};
  shardlib_sparse_options const sparse = {.rule = SHARDLIB_ROWS_SGD, .lr = 0.5};
  shardlib_tables tables;
  shardlib_lookup lookup;
  shardlib_optimizer sgd;
  TRY(shardlib_tables_create(world, &users, 1, NULL, &tables));
  TRY(shardlib_lookup_create(tables, &lookup));
  TRY(shardlib_optimizer_create_sparse(tables, &sparse, &sgd));

  shardlib_step_report report;
  for (int step = 0; step < 50; ++step) {
    TRY(backward(fsdp, lookup, rank));
    TRY(shardlib_updater_step(updater, lion, rate, NULL, &report));
    TRY(shardlib_step(sgd, 0, NULL, NULL));
  }
  if (rank == 0) printf("after %d updates the loss is %.3f\n", (int)report.updates, report.loss);

  TRY(shardlib_optimizer_destroy(sgd));
  TRY(shardlib_lookup_destroy(lookup));
  TRY(shardlib_tables_destroy(tables));
  TRY(shardlib_updater_destroy(updater));
  TRY(shardlib_fsdp_destroy(fsdp));
  return shardlib_model_destroy(model);
}

int main(void) {
  float rate = 0.001F;
  return exit_status(shardlib_launch(ranks, NULL, train, &rate));
}
