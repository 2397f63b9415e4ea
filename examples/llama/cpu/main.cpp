#include "llama/cpu/learner.hpp"
#include "llama/model/architecture.hpp"
#include "lm/cpu/main.hpp"

int main(int argc, char** argv) { return lm::train_on_cpus<lm::llama::Llama>(argc, argv); }
