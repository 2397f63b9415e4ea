#pragma once

#include <shardlib/core/random.hpp>

#include <string>
#include <vector>

#include "lm/cpu/device.hpp"
#include "lm/train/learner.hpp"
#include "two_ranks.hpp"

namespace bench {

/// A whole bf16 training step of one of the examples' language models, on random tokens. Each data
/// rank has `micro_batches`. The library's share is all of rank 0's time outside the engine's own
/// maths, waits for the other rank included.
template <class Config>
void add_lm_step(std::string const& name, sl::Group<> const& world, Ranks const& ranks,
                 Config const& config, lm::LearnerOptions options, sl::Index micro_batches = 1) {
  options.sharding.param_dtype = sl::DType::bfloat16;
  add(name, 7, [&world, &ranks, config, options, micro_batches](benchmark::State& state) {
    auto const learner = make_cpu_learner(world, config, options);
    std::vector<lm::Token> tokens(options.samples * (options.positions + 1));
    auto const forward = [&](sl::Batch const& batch) {
      sl::RandomKey const key = sl::RandomKey{0, "tokens"}.fork(batch.samples[0]);
      for (sl::Index drawn = 0; lm::Token & token : tokens) {
        token = static_cast<lm::Token>(key.bits(drawn++) % config.vocabulary);
      }
      return learner->forward({tokens, options.positions}, 0, batch.work);
    };
    sl::Sampler sampler{std::nullopt, {.micro_batch = options.samples}};
    auto const trainer = learner->trainer(
        sampler,
        {forward, [&](sl::Batch const& batch) { learner->backward(batch.loss_scale, batch.work); }},
        {.accumulation = micro_batches,
         .clip = {1},
         .lr = 1e-4,
         .weight_decay = 0.1,
         .use_warmup_cosine = false});
    auto const step = [&] { trainer->train(1, 1, trainer->step() + 1); };
    step();
    lm::CpuDevice::Seconds const before = lm::CpuDevice::seconds();
    double const total = time_together(state, ranks, 0, step);
    lm::CpuDevice::Seconds const after = lm::CpuDevice::seconds();
    double const products = (after.products - before.products) / total;
    double const other_maths = (after.other_maths - before.other_maths) / total;
    state.counters["products_share"] = products;
    state.counters["other_maths_share"] = other_maths;
    state.counters["library_share"] = 1 - products - other_maths;
    if (trainer->report().updates != state.iterations() + 1)
      state.SkipWithError("a step was skipped");
    state.counters["pss_mib"] = ranks.largest(proportional_mib());

    // A trace of three more steps shows how much of the library's share is collectives and waits.
    auto const trace = learner->trace("/dev/null");
    trainer->train(1, 1, trainer->step() + 3);
    sl::TraceSummary const summary = trace->finish();
    state.counters["communication_share"] = summary.exposed_seconds.front() / summary.seconds;
  });
}

}  // namespace bench
