// A whole training step of the example's GPT-2 124M in bf16, with 256 tokens a rank.

#include "gpt/cpu/learner.hpp"
#include "lm_step.hpp"

int main(int argc, char** argv) {
  return bench::run_on_two_ranks(argc, argv, [](sl::Group<>& world, bench::Ranks const& ranks) {
    bench::add_lm_step("default", world, ranks, lm::gpt::Config{}, {.positions = 256});
  });
}
