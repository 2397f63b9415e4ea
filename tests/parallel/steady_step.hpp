#pragma once

#include <shardlib/parallel/cross_entropy.hpp>
#include <shardlib/parallel/experts.hpp>
#include <shardlib/parallel/lookup.hpp>
#include <shardlib/parallel/redistribute.hpp>
#include <shardlib/parallel/sampler.hpp>

#include "parallel/pipeline_relay.hpp"
#include "support/harness.hpp"

namespace test {

/// Makes every call of parallel/, on 3 ranks and with uneven shares.
struct SteadyStep {
  static constexpr sl::SplitVocabulary vocabulary{15, 7};

  explicit SteadyStep(Group const& world)
      : group{world},
        ids{upload(world, std::vector{3, 14, 3, 0, 9, 9, 7})},
        memory{upload(world, std::vector<float>(200, 1))} {
    route();
  }

  void run() {
    using namespace sl::layout;
    Stream const stream = group.stream();
    sl::Shape const shape{7, 5};
    auto const array = [&](Index slot, sl::ActivationLayout how) {
      return sl::TensorView{memory.data() + 40 * slot, how.box(shape, group.rank(), 3).sizes};
    };
    sl::TensorView const table{memory.data() + 160, {5, 5}};
    lookup.forward(table, ids, array(0, partial), stream);
    for (auto const from : {partial, split(0), split(1)}) {
      for (auto const to : {replicated, split(0), split(1)})
        redistribute(array(0, from), array(1, to), {shape, from, to, from == partial}, stream);
    }
    auto const addend = [&](int k) { return array(k, partial); };
    in_grains(addend, array(2, replicated), {shape, partial, replicated}, stream);
    auto const logits = array(2, replicated);
    sampler.draw(logits, ids, {.temperature = 1}, stream);
    loss.forward(logits, ids, {.mean = memory.data() + 199}, stream);
    loss.backward(logits, logits, {}, stream);
    lookup.backward(ids, logits, table, {}, stream);
    use_experts(logits, staged_rows);
    use_experts(logits, shared_rows);
    relay.run(4, true, stream);
  }

  /// These are apart from `run`, since the host waits in them.
  void route() { dispatcher.route(routing, choices, group.stream()); }
  void run_forwards() { relay.run(5, false, group.stream()); }

  void use_experts(sl::TensorView<float> tokens, sl::Buffer<float, Place> const& rows) {
    Stream const stream = group.stream();
    std::span const kept{memory.data(), 35};
    std::span const weights{memory.data() + 160, 7};
    dispatcher.dispatch(routing, tokens, rows, stream);
    dispatcher.combine_and_keep(routing, rows, weights, tokens, kept, {}, stream);
    dispatcher.combine_backward(routing, tokens, weights, kept, rows,
                                std::span{memory.data() + 40, 7}, stream);
    dispatcher.dispatch_backward(routing, rows, tokens, {}, stream);
  }

  Group group;
  sl::Buffer<int, Place> ids;
  sl::Buffer<float, Place> memory;
  sl::Redistributor<Place> redistribute{group};
  sl::Redistributor<Place> in_grains{group, 5};
  sl::SplitLookup<Place> lookup{group, vocabulary, {.width = 5}};
  sl::SplitCrossEntropy<Place> loss{group, vocabulary};
  sl::SplitSampler<Place> sampler{group, vocabulary};
  sl::ExpertDispatcher<Place> dispatcher{group, {4, 1, 5, 7, 21}};
  sl::ExpertRouting<Place> routing = dispatcher.make_routing();
  sl::Buffer<int, Place> choices = upload(group, std::vector{3, 1, 3, 0, 2, 2, 1});
  sl::Buffer<float, Place> staged_rows{105, group.stream()};
  sl::Buffer<float, Place> shared_rows = group.allocate<float>(105);
  Relay relay = relay_on(group, sl::interleaved_one_f_one_b({3, 6, 4}));
};

}  // namespace test
