// A whole training step of the example's Llama in bf16, on two samples of 256 tokens. It has the
// shape of SmolLM2-135M, but heads that two ranks can share evenly.

#include "llama/cpu/learner.hpp"
#include "lm_step.hpp"

int main(int argc, char** argv) {
  return bench::run_on_two_ranks(argc, argv, [](sl::Group<>& world, bench::Ranks const& ranks) {
    lm::llama::Config config{
        {.vocabulary = 49152, .positions = 256, .layers = 30, .heads = 12, .width = 576}};
    config.kv_heads = 4;
    config.inner_width = 1536;
    config.rotation.base = 1e5;
    bench::add_lm_step("data", world, ranks, config, {.samples = 1});
    bench::add_lm_step("tensor", world, ranks, config, {.samples = 2, .tensor_ranks = 2});
    bench::add_lm_step("sequence", world, ranks, config,
                       {.samples = 2, .tensor_ranks = 2, .sequence_parallel = true});
  });
}
