// A whole training step of the example's GPT-2 124M in bf16, with 256 tokens a rank.

#include <shardlib/core/random.hpp>

#include <vector>

#include "gpt/cpu/learner.hpp"
#include "two_ranks.hpp"

int main(int argc, char** argv) {
  return bench::run_on_two_ranks(argc, argv, [](sl::Group<>& world, bench::Ranks const& ranks) {
    bench::add("default", 7, [&](benchmark::State& state) {
      gpt::LearnerOptions const options{
          .positions = 256, .param_dtype = sl::DType::bfloat16, .lr = 1e-4};
      auto const learner = gpt::make_cpu_learner(world, options);
      sl::RandomKey const key = sl::RandomKey{0, "tokens"}.fork(world.rank());
      std::vector<gpt::Token> tokens(options.positions + 1);
      sl::Index drawn = 0;
      auto const draw = [&] {
        for (gpt::Token& token : tokens)
          token = static_cast<gpt::Token>(key.bits(drawn++) % options.config.vocabulary);
      };
      sl::StepReport report{};
      auto const train = [&] {
        learner->accumulate({tokens, options.positions});
        report = learner->step();
      };
      bench::time_together(state, ranks, 1, train, draw);
      if (report.updates != state.iterations() + 1) state.SkipWithError("a step was skipped");
      state.counters["pss_mib"] = ranks.largest(bench::proportional_mib());
    });
  });
}
