// A whole training step of the example's GPT-2 124M in bf16, with 256 tokens a rank.

#include <shardlib/core/random.hpp>

#include <vector>

#include "gpt/cpu/learner.hpp"
#include "lm/cpu/device.hpp"
#include "two_ranks.hpp"

int main(int argc, char** argv) {
  return bench::run_on_two_ranks(argc, argv, [](sl::Group<>& world, bench::Ranks const& ranks) {
    bench::add("default", 7, [&](benchmark::State& state) {
      lm::gpt::Config const config;
      lm::LearnerOptions options{.positions = 256};
      options.sharding.param_dtype = sl::DType::bfloat16;
      auto const learner = make_cpu_learner(world, config, options);
      std::vector<lm::Token> tokens(options.positions + 1);
      auto const forward = [&](sl::Batch const& batch) {
        sl::RandomKey const key = sl::RandomKey{0, "tokens"}.fork(batch.samples[0]);
        for (sl::Index drawn = 0; lm::Token & token : tokens) {
          token = static_cast<lm::Token>(key.bits(drawn++) % config.vocabulary);
        }
        return learner->forward({tokens, options.positions}, 0);
      };
      sl::Sampler sampler{std::nullopt};
      auto const trainer = learner->trainer(
          sampler, {forward, [&](sl::Batch const& batch) { learner->backward(batch.loss_scale); }},
          {.clip = {1}, .lr = 1e-4, .weight_decay = 0.1, .use_warmup_cosine = false});
      auto const step = [&] { trainer->train(1, 1, trainer->step() + 1); };
      step();
      lm::CpuDevice::Seconds const before = lm::CpuDevice::seconds();
      double const total = bench::time_together(state, ranks, 0, step);
      lm::CpuDevice::Seconds const after = lm::CpuDevice::seconds();
      state.counters["products_share"] = (after.products - before.products) / total;
      state.counters["other_maths_share"] = (after.other_maths - before.other_maths) / total;
      if (trainer->report().updates != state.iterations() + 1)
        state.SkipWithError("a step was skipped");
      state.counters["pss_mib"] = ranks.largest(bench::proportional_mib());
    });
  });
}
