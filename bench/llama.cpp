// A whole training step of the example's Llama in bf16, on samples of 256 tokens. It has the shape
// of SmolLM2-135M, but heads that two ranks, or four grains, can share evenly.

#include "llama/cpu/learner.hpp"
#include "lm_step.hpp"

int main(int argc, char** argv) {
  return bench::run_on_two_ranks(argc, argv, [](sl::Group<>& world, bench::Ranks const& ranks) {
    lm::llama::Config config{
        {.vocabulary = 49152, .positions = 256, .layers = 30, .heads = 12, .width = 576}};
    config.kv_heads = 4;
    config.inner_width = 1536;
    config.rotation.base = 1e5;
    auto const add = [&](std::string const& name, lm::LearnerOptions options,
                         sl::Index micro_batches = 1) {
      bench::add_lm_step(name, world, ranks, config, options, micro_batches);
      options.grains = 4;
      bench::add_lm_step(name + "/grains", world, ranks, config, options, micro_batches);
    };
    add("data", {.samples = 1});
    add("tensor", {.samples = 2, .tensor_ranks = 2});
    add("sequence", {.samples = 2, .tensor_ranks = 2, .sequence_parallel = true});

    lm::LearnerOptions staged{.samples = 1, .pipeline_ranks = 2};
    staged.sharding.options.strategy = sl::Strategy::shard_grad_op;  // as train_llama chooses
    add("pipeline", staged, 4);

    config.layers = 8;
    config.experts = 8;
    config.experts_per_token = 2;
    add("mixtral", {.samples = 1, .expert_ranks = 2});
  });
}
