#include "llama/engine/engine.hpp"
#include "llama/model/architecture.hpp"
#include "lm/cuda/main.cuh"

int main(int argc, char** argv) {
  return lm::train_on_gpus<lm::llama::Llama, lm::llama::Engine>(argc, argv);
}
