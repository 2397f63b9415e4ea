#include "gpt/cpu/learner.hpp"
#include "gpt/model/architecture.hpp"
#include "lm/cpu/main.hpp"

int main(int argc, char** argv) { return lm::train_on_cpus<lm::gpt::Gpt2>(argc, argv); }
