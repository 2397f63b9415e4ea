/* The sizes of a published GPT-2. */
#ifndef EXAMPLES_C_GPT2_SIZES_H
#define EXAMPLES_C_GPT2_SIZES_H

#include <shardlib/interop/c.h>

#include <string.h>

#include "common.h"

typedef struct Gpt2Sizes {
  int64_t vocabulary, positions, width, layers;
  char const* prefix; /* What the files have before each name. */
} Gpt2Sizes;

/* They are also in config.json, but the tensors tell them with no JSON parser. */
static int read_sizes(char const* folder, Gpt2Sizes* sizes) {
  shardlib_files files;
  shardlib_stored_tensor const* tensors;
  size_t count;
  TRY(shardlib_files_open(folder, &files));
  TRY(shardlib_files_tensors(files, &tensors, &count));
  *sizes = (Gpt2Sizes){.prefix = ""};
  for (shardlib_stored_tensor const* tensor = tensors; tensor < tensors + count; ++tensor) {
    if (strstr(tensor->name, ".ln_1.weight") != NULL) ++sizes->layers;
    if (strcmp(tensor->name, "transformer.wte.weight") == 0) sizes->prefix = "transformer.";
    if (tensor->ndim != 2) continue;
    if (strstr(tensor->name, "wpe.weight") != NULL) sizes->positions = tensor->shape[0];
    if (strstr(tensor->name, "wte.weight") != NULL) {
      sizes->vocabulary = tensor->shape[0];
      sizes->width = tensor->shape[1];
    }
  }
  return shardlib_files_destroy(files);
}

#endif
