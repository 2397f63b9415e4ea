/* llm_c_layout.cpp in C99: llm_c_layout_c FOLDER OUT [RANKS]. */

#include <shardlib/interop/c.h>

#include <stdio.h>
#include <stdlib.h>

#include "common.h"
#include "gpt2_sizes.h"

typedef struct Job {
  char const* published;
  char const* exported;
  Gpt2Sizes sizes;
} Job;

static int shard_engine(shardlib_group world, Gpt2Sizes const* sizes, shardlib_fsdp* fsdp) {
  int64_t const l = sizes->layers;
  int64_t const c = sizes->width;
  struct {
    char const* name;
    int ndim;
    int64_t shape[3];
  } const tensors[] = {{"wte.weight", 2, {(sizes->vocabulary + 127) / 128 * 128, c}},
                       {"wpe.weight", 2, {sizes->positions, c}},
                       {"h.ln_1.weight", 2, {l, c}},
                       {"h.ln_1.bias", 2, {l, c}},
                       {"h.attn.c_attn.weight", 3, {l, 3 * c, c}},
                       {"h.attn.c_attn.bias", 2, {l, 3 * c}},
                       {"h.attn.c_proj.weight", 3, {l, c, c}},
                       {"h.attn.c_proj.bias", 2, {l, c}},
                       {"h.ln_2.weight", 2, {l, c}},
                       {"h.ln_2.bias", 2, {l, c}},
                       {"h.mlp.c_fc.weight", 3, {l, 4 * c, c}},
                       {"h.mlp.c_fc.bias", 2, {l, 4 * c}},
                       {"h.mlp.c_proj.weight", 3, {l, c, 4 * c}},
                       {"h.mlp.c_proj.bias", 2, {l, c}},
                       {"ln_f.weight", 1, {c}},
                       {"ln_f.bias", 1, {c}}};
  shardlib_model model;
  size_t id;
  TRY(shardlib_model_create(&model));
  for (size_t i = 0; i < sizeof tensors / sizeof *tensors; ++i)
    TRY(shardlib_model_add(model, tensors[i].name, tensors[i].ndim, tensors[i].shape, NULL, &id));
  TRY(shardlib_fsdp_create(world, model, NULL, fsdp));
  return shardlib_model_destroy(model);
}

static int run_rank(shardlib_group world, void* context) {
  Job const* job = context;
  shardlib_fsdp fsdp;
  shardlib_state state;
  shardlib_state gpt2;
  TRY(shard_engine(world, &job->sizes, &fsdp));
  TRY(shardlib_state_create(world, &state));
  TRY(shardlib_state_add_fsdp(state, fsdp));

  TRY(shardlib_state_trim(state, "wte.weight", 0, job->sizes.vocabulary));
  TRY(shardlib_state_transpose(state, "h.*.c_*.weight", 1, 2));
  TRY(shardlib_state_unstack(state, "h.{tensor}", 0, "h.{layer}.{tensor}"));
  TRY(shardlib_state_prefixed(state, job->sizes.prefix, &gpt2));
  shardlib_load_options const without_masks = {.drop = "*.attn.bias"};
  TRY(shardlib_load_with(gpt2, job->published, &without_masks, NULL, NULL));
  shardlib_export_options const with_config = {.files_from = job->published};
  TRY(shardlib_export_weights_with(gpt2, job->exported, &with_config, NULL));

  TRY(shardlib_state_destroy(gpt2));
  TRY(shardlib_state_destroy(state));
  return shardlib_fsdp_destroy(fsdp);
}

int main(int argc, char** argv) {
  if (argc < 3) {
    fprintf(stderr, "usage: %s FOLDER OUT [RANKS]\n", argv[0]);
    return 2;
  }
  Job job = {.published = argv[1], .exported = argv[2]};
  int status = read_sizes(job.published, &job.sizes);
  if (status == SHARDLIB_OK)
    status = shardlib_launch(argc > 3 ? atoi(argv[3]) : 3, NULL, run_rank, &job);
  return exit_status(status);
}
