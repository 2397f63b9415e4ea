// All that sharding costs in one training step of GPT-2 124M, with no model maths.

#include <shardlib/optim/adamw.hpp>

#include "gpt2_shapes.hpp"
#include "two_ranks.hpp"

namespace {

void time_step(benchmark::State& state, sl::Group<> const& world, bench::Ranks const& ranks,
               bool copying_gather) {
  bench::ShardedGpt2 fsdp{world,
                          bench::gpt2_shapes(),
                          sl::wrap::ByKind{"Block"},
                          {.copying_gather = copying_gather, .overwrites_gradients = true}};
  sl::AdamW adamw{fsdp, {.lr = 1e-4}};
  sl::StepReport report{};
  bench::time_together(state, ranks, 2, [&] {
    bench::pass_without_maths(fsdp, world.stream());
    report = sl::step(adamw, sl::Clip<sl::L2>{1}).read();
    world.barrier();
  });
  if (report.updates != state.iterations() + 2) state.SkipWithError("a step was skipped");
  state.counters["pss_mib"] = ranks.largest(bench::proportional_mib());
}

}  // namespace

int main(int argc, char** argv) {
  return bench::run_on_two_ranks(argc, argv, [](sl::Group<>& world, bench::Ranks const& ranks) {
    bench::add("default", 15,
               [&](benchmark::State& state) { time_step(state, world, ranks, false); });
    bench::add("copying_gather", 15,
               [&](benchmark::State& state) { time_step(state, world, ranks, true); });
  });
}
