/* Takes a GPT-2 from its published folder to an export, in C99: load_gpt2 FOLDER OUT [RANKS].
 *
 * A trainer loads FOLDER, such as distilgpt2's, and saves OUT/checkpoint with its optimizer. An
 * evaluator then loads the weights alone from that, and exports them to OUT/model. */

#include <shardlib/interop/c.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common.h"
#include "gpt2_sizes.h"

typedef struct Job {
  char const* published;
  char checkpoint[4096];
  char exported[4096];
  Gpt2Sizes sizes;
} Job;

/* Adds a module's weight and bias. With no `inputs` it is a layer norm, whose weight is a vector.
 */
static int add_module(shardlib_model model, char const* prefix, char const* module, int64_t inputs,
                      int64_t outputs) {
  int64_t const shape[] = {inputs, outputs};
  char name[128];
  size_t id;
  snprintf(name, sizeof name, "%s%s.weight", prefix, module);
  TRY(shardlib_model_add(model, name, inputs == 0 ? 1 : 2, inputs == 0 ? &outputs : shape, NULL,
                         &id));
  snprintf(name, sizeof name, "%s%s.bias", prefix, module);
  return shardlib_model_add(model, name, 1, &outputs, NULL, &id);
}

/* The engine's own model, with a unit for each layer. Its names lack the files' "transformer.". */
static int shard_gpt2(shardlib_group world, Job const* job, shardlib_fsdp* fsdp) {
  int64_t const width = job->sizes.width;
  shardlib_model model;
  size_t id;
  TRY(shardlib_model_create(&model));
  TRY(shardlib_model_add(model, "wte.weight", 2, (int64_t[]){job->sizes.vocabulary, width}, NULL,
                         &id));
  TRY(shardlib_model_add(model, "wpe.weight", 2, (int64_t[]){job->sizes.positions, width}, NULL,
                         &id));
  for (int layer = 0; layer < job->sizes.layers; ++layer) {
    char prefix[32];
    snprintf(prefix, sizeof prefix, "h.%d", layer);
    TRY(add_module(model, prefix, ".ln_1", 0, width));
    TRY(add_module(model, prefix, ".attn.c_attn", width, 3 * width));
    TRY(add_module(model, prefix, ".attn.c_proj", width, width));
    TRY(add_module(model, prefix, ".ln_2", 0, width));
    TRY(add_module(model, prefix, ".mlp.c_fc", width, 4 * width));
    TRY(add_module(model, prefix, ".mlp.c_proj", 4 * width, width));
    TRY(shardlib_model_add_unit(model, prefix, &id));
  }
  TRY(add_module(model, "", "ln_f", 0, width));
  TRY(shardlib_fsdp_create(world, model, NULL, fsdp));
  return shardlib_model_destroy(model);
}

static char const* without_prefix(void* prefix, char const* name) {
  return strncmp(name, prefix, strlen(prefix)) == 0 ? name + strlen(prefix) : name;
}

static int run_trainer(shardlib_group world, Job const* job) {
  shardlib_fsdp fsdp;
  shardlib_state state;
  TRY(shard_gpt2(world, job, &fsdp));
  TRY(shardlib_state_create(world, &state));
  TRY(shardlib_state_add_fsdp(state, fsdp));

  /* The files hold each layer's causal mask, which is not one of the model's tensors. */
  shardlib_load_options const as_published = {
      .rename = without_prefix, .context = "transformer.", .drop = "h.*.attn.bias"};
  TRY(shardlib_load_with(state, job->published, &as_published, NULL, NULL));

  shardlib_optimizer adamw;
  TRY(shardlib_optimizer_create(fsdp, NULL, &adamw));
  TRY(shardlib_state_add_optimizer(state, adamw));
  TRY(shardlib_save(state, job->checkpoint, NULL)); /* train.c has the steps that come before */

  TRY(shardlib_optimizer_destroy(adamw));
  TRY(shardlib_state_destroy(state));
  return shardlib_fsdp_destroy(fsdp);
}

static int run_evaluator(shardlib_group world, Job const* job) {
  shardlib_fsdp fsdp;
  shardlib_state state;
  TRY(shard_gpt2(world, job, &fsdp));
  TRY(shardlib_state_create(world, &state));
  TRY(shardlib_state_add_fsdp(state, fsdp));

  shardlib_load_options const weights_alone = {.drop = "*.exp_avg* adamw.*"};
  TRY(shardlib_load_with(state, job->checkpoint, &weights_alone, NULL, NULL));

  int rank;
  void* embedding;
  TRY(shardlib_group_rank(world, &rank));
  TRY(shardlib_fsdp_acquire(fsdp, 0, SHARDLIB_FORWARD, NULL));
  TRY(shardlib_fsdp_weights(fsdp, 0, &embedding));
  float const last = ((float const*)embedding)[job->sizes.vocabulary * job->sizes.width - 1];
  if (rank == 0) printf("%d layers; wte.weight ends in %.9g\n", (int)job->sizes.layers, last);
  TRY(shardlib_fsdp_release(fsdp, 0, NULL));

  shardlib_state named;
  shardlib_export_options const with_config = {.files_from = job->published};
  TRY(shardlib_state_prefixed(state, "transformer.", &named));
  TRY(shardlib_export_weights_with(named, job->exported, &with_config, NULL));

  TRY(shardlib_state_destroy(named));
  TRY(shardlib_state_destroy(state));
  return shardlib_fsdp_destroy(fsdp);
}

static int run_rank(shardlib_group world, void* job) {
  TRY(run_trainer(world, job));
  return run_evaluator(world, job);
}

int main(int argc, char** argv) {
  if (argc < 3) {
    fprintf(stderr, "usage: %s FOLDER OUT [RANKS]\n", argv[0]);
    return 2;
  }
  Job job = {.published = argv[1]};
  snprintf(job.checkpoint, sizeof job.checkpoint, "%s/checkpoint", argv[2]);
  snprintf(job.exported, sizeof job.exported, "%s/model", argv[2]);
  int const status = read_sizes(job.published, &job.sizes);
  if (status != SHARDLIB_OK) return exit_status(status);
  return exit_status(shardlib_launch(argc > 3 ? atoi(argv[3]) : 2, NULL, run_rank, &job));
}
