// Clipping, an update and the cast to bf16, on each rank's half of GPT-2 124M.

#include <shardlib/optim/adamw.hpp>

#include "../examples/lion.hpp"
#include "gpt2_shapes.hpp"
#include "two_ranks.hpp"

int main(int argc, char** argv) {
  return bench::run_on_two_ranks(argc, argv, [](sl::Group<>& world, bench::Ranks const& ranks) {
    auto const add = [&](std::string const& name, auto rule) {
      bench::add(name, 15, [&world, &ranks, rule](benchmark::State& state) {
        bench::ShardedGpt2 fsdp{
            world, bench::gpt2_shapes(), sl::wrap::ByKind{"Block"}, {.overwrites_gradients = true}};
        sl::DenseOptimizer optimizer{fsdp, rule, {.weight_decay = 0.01}};
        sl::StepReport report{};
        bench::time_together(
            state, ranks, 2, [&] { report = sl::step(optimizer, sl::Clip<sl::L2>{1}).read(); },
            [&] { bench::pass_without_maths(fsdp, world.stream()); });
        if (report.skipped || report.clip_factor >= 1)
          state.SkipWithError("the step did not clip and update");
      });
    };
    add("default", sl::rules::AdamW{});
    add("lion", Lion{});
  });
}
