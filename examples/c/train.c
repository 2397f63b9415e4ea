/* Trains y = w x + b in each of 1,000 lanes, in C99: train_c FOLDER [RANKS]. It runs 100 steps,
 * going on from the checkpoint in FOLDER if there is one, and saves it there. */

#include <shardlib/interop/c.h>

#include <stdio.h>
#include <stdlib.h>

#include "common.h"

static int64_t const lanes = 1000;

/* One micro-batch of the line y = 2 x - 1. */
static int backward(shardlib_fsdp fsdp, size_t const ids[2], float x) {
  void* weights[2];
  void* gradients[2];
  float loss = 0;
  TRY(shardlib_fsdp_acquire(fsdp, 0, SHARDLIB_FORWARD, NULL));
  for (int k = 0; k < 2; ++k) TRY(shardlib_fsdp_weights(fsdp, ids[k], &weights[k]));
  float const* const w = weights[0];
  float const* const b = weights[1];
  for (int64_t i = 0; i < lanes; ++i) {
    float const error = w[i] * x + b[i] - (2 * x - 1);
    loss += error * error / (float)lanes;
  }

  TRY(shardlib_fsdp_begin_backward_pass(fsdp, 1, &loss, NULL));
  TRY(shardlib_fsdp_acquire_gradients(fsdp, 0, NULL));
  for (int k = 0; k < 2; ++k) TRY(shardlib_fsdp_gradient(fsdp, ids[k], &gradients[k]));
  for (int64_t i = 0; i < lanes; ++i) {
    float const slope = 2 * (w[i] * x + b[i] - (2 * x - 1)) / (float)lanes;
    ((float*)gradients[0])[i] = slope * x;
    ((float*)gradients[1])[i] = slope;
  }
  TRY(shardlib_fsdp_release(fsdp, 0, NULL));
  return shardlib_fsdp_finish_backward(fsdp, 0, NULL);
}

/* A rank with no sample stands in for both passes. */
static int idle(shardlib_fsdp fsdp) {
  TRY(shardlib_fsdp_idle(fsdp, SHARDLIB_FORWARD, NULL));
  return shardlib_fsdp_idle(fsdp, SHARDLIB_BACKWARD, NULL);
}

static int has_checkpoint(char const* folder) {
  char path[4096];
  snprintf(path, sizeof path, "%s/manifest.json", folder);
  FILE* const manifest = fopen(path, "r");
  return manifest != NULL && fclose(manifest) == 0;
}

static int train(shardlib_group world, void* folder) {
  int rank, ranks;
  TRY(shardlib_group_rank(world, &rank));
  TRY(shardlib_group_size(world, &ranks));

  shardlib_model model;
  size_t ids[2];
  shardlib_model_add_options const random = {.init = SHARDLIB_INIT_NORMAL, .second = 0.1};
  TRY(shardlib_model_create(&model));
  TRY(shardlib_model_add(model, "weight", 1, &lanes, &random, &ids[0]));
  TRY(shardlib_model_add(model, "bias", 1, &lanes, NULL, &ids[1]));

  shardlib_fsdp fsdp;
  shardlib_optimizer adamw;
  shardlib_optimizer_options options = shardlib_optimizer_defaults(SHARDLIB_ADAMW);
  options.lr = 0.05;
  options.weight_decay = 0;
  TRY(shardlib_fsdp_create(world, model, NULL, &fsdp));
  TRY(shardlib_optimizer_create(fsdp, &options, &adamw));

  shardlib_state state;
  int64_t step = 0;
  TRY(shardlib_state_create(world, &state));
  TRY(shardlib_state_add_fsdp(state, fsdp));
  TRY(shardlib_state_add_optimizer(state, adamw));
  TRY(shardlib_state_add_integer(state, "step", &step));
  if (has_checkpoint(folder)) TRY(shardlib_load(state, folder, NULL));

  for (int64_t const last = step + 100; step < last;) {
    /* A step has six samples, whatever the number of ranks. */
    for (int sample = rank; sample - rank < 6; sample += ranks) {
      TRY(sample < 6 ? backward(fsdp, ids, (float)sample / 2 - 1) : idle(fsdp));
    }
    shardlib_step_report report;
    TRY(shardlib_step(adamw, 1.0, NULL, &report));
    if (++step % 50 == 0 && rank == 0) printf("step %3d  loss %.9g\n", (int)step, report.loss);
  }
  TRY(shardlib_save(state, folder, NULL));

  TRY(shardlib_state_destroy(state));
  TRY(shardlib_optimizer_destroy(adamw));
  TRY(shardlib_fsdp_destroy(fsdp));
  return shardlib_model_destroy(model);
}

int main(int argc, char** argv) {
  if (argc < 2) {
    fprintf(stderr, "usage: %s FOLDER [RANKS]\n", argv[0]);
    return 2;
  }
  return exit_status(shardlib_launch(argc > 2 ? atoi(argv[2]) : 2, NULL, train, argv[1]));
}
