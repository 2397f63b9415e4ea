// All that sharding costs in one training step of GPT-2 124M, with no model maths. Under mpirun it
// uses MPI. With BENCH_HYBRID set, it runs two replicas of two ranks; with BENCH_THREADS, one rank;
// and with BENCH_GROWTH, growth.hpp.

#include <shardlib/comm/connect.hpp>
#include <shardlib/comm/threads.hpp>
#include <shardlib/train/trainer.hpp>

#include <cstdlib>

#include "gpt2_shapes.hpp"
#include "growth.hpp"
#include "two_ranks.hpp"

namespace {

void add_step(std::string const& name, sl::Group<> const& all, bench::Ranks const& ranks,
              sl::ShardingOptions options, int threads = 1) {
  options.overwrites_gradients = true;
  bench::add(name, 15, [&all, &ranks, options, threads](benchmark::State& state) {
    sl::Group<> const world = sl::with_threads(all, threads);
    bench::ShardedGpt2 fsdp{world, bench::gpt2_shapes(), sl::wrap::ByKind{"Block"}, options};
    sl::AdamW adamw{fsdp, {.lr = 1e-4, .state_dtype = options.master_dtype}};
    sl::StepReport report{};
    bench::time_together(state, ranks, 2, [&] {
      bench::pass_without_maths(fsdp, world.stream());
      report = sl::step(adamw, sl::Clip<sl::L2>{1}).read();
      world.barrier();
    });
    if (report.updates != state.iterations() + 2) state.SkipWithError("a step was skipped");
    state.counters["pss_mib"] = ranks.largest(bench::proportional_mib());
  });
}

/// The trainer's cost does not grow with the tensors, and would drown in the noise of a real step.
/// So this times a thousand steps on the same tensors at width 1, with the trainer and without.
void add_tiny_steps(sl::Group<> const& world, bench::Ranks const& ranks, bool with_trainer) {
  constexpr sl::Index steps = 1000;
  bench::add(
      with_trainer ? "tiny_trainer" : "tiny_loop", 9,
      [&world, &ranks, with_trainer](benchmark::State& state) {
        bench::ShardedGpt2 fsdp{world,
                                bench::gpt2_shapes(1, 1),
                                sl::wrap::ByKind{"Block"},
                                {.overwrites_gradients = true}};
        sl::AdamW adamw{fsdp, {.lr = 1e-4}};
        sl::Sampler sampler{1'000'000};
        auto const forward = [&](sl::Batch const& /*batch*/) {
          bench::forward_without_maths(fsdp, {});
          return sl::MicroBatch{};
        };
        auto const backward = [&](sl::Batch const& /*batch*/) {
          bench::backward_without_maths(fsdp, {});
        };
        sl::Trainer trainer{
            fsdp, adamw, sampler, {forward, backward}, {.clip = {1}, .total_steps = 100 * steps}};
        bench::time_together(state, ranks, 1, [&] {
          if (with_trainer) trainer.train(1, 10, trainer.step() + steps);
          for (sl::Index step = 0; !with_trainer && step < steps; ++step) {
            bench::pass_without_maths(fsdp, {});
            sl::step(adamw, sl::Clip<sl::L2>{1});
          }
        });
        if (adamw.last_report().read().updates != 10 * steps)
          state.SkipWithError("a step was skipped");
      });
}

void start_ranks() {
  if (sl::find_launcher().kind == sl::LauncherKind::mpirun) {
    sl::Group<> ranks_of_mpi = sl::connect({.force_mpi = true});
    bench::run_on(ranks_of_mpi,
                  [](auto& world, auto& ranks) { add_step("mpi", world, ranks, {}); });
  } else if (std::getenv("BENCH_GROWTH") != nullptr) {
    bench::run_on_processes(2, bench::add_growth);
  } else if (std::getenv("BENCH_HYBRID") != nullptr) {
    bench::run_on_processes(4, [](auto& world, auto& ranks) {
      add_step("hybrid_shard", world, ranks,
               {.strategy = sl::Strategy::hybrid_shard, .shard_ranks = 2});
    });
  } else if (std::getenv("BENCH_THREADS") != nullptr) {
    bench::run_on_processes(1, [](auto& world, auto& ranks) {
      add_step("one_thread", world, ranks, {});
      add_step("two_threads", world, ranks, {}, 2);
    });
  } else {
    bench::run_on_processes(2, [](auto& world, auto& ranks) {
      using sl::BlockCodec;
      constexpr sl::DType bf16 = sl::DType::bfloat16;
      bench::add_streaming(ranks);
      add_step("default", world, ranks, {});
      add_step("copying_gather", world, ranks, {.copying_gather = true});
      add_step("shard_grad_op", world, ranks,
               {.strategy = sl::Strategy::shard_grad_op, .copying_gather = true});
      add_step("no_shard", world, ranks, {.strategy = sl::Strategy::no_shard});
      add_step("eight_bytes", world, ranks, {.master_dtype = bf16, .gradient_dtype = bf16});
      add_step("int8_gathers", world, ranks, {.gather_codec = BlockCodec::int8});
      add_step("fp8_and_int4", world, ranks,
               {.gather_codec = BlockCodec::fp8, .gradient_codec = BlockCodec::int4});
      for (bool const with_trainer : {false, true}) add_tiny_steps(world, ranks, with_trainer);
    });
  }
}

}  // namespace

int main(int argc, char** argv) { return bench::run_program(argc, argv, start_ranks); }
