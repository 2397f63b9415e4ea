#include "gpt/engine/engine.hpp"
#include "gpt/model/architecture.hpp"
#include "lm/cuda/main.cuh"

int main(int argc, char** argv) {
  return lm::train_on_gpus<lm::gpt::Gpt2, lm::gpt::Engine>(argc, argv);
}
