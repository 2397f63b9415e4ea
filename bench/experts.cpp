// One layer of Mixtral 8x7B without its products: two ranks each send 4,096 tokens of width 4,096,
// in bf16, to 2 of 8 experts, and combine what comes back. bench/peers/experts.py does the same.

#include <shardlib/core/random.hpp>
#include <shardlib/parallel/experts.hpp>

#include "two_ranks.hpp"

namespace {

constexpr sl::DispatchOptions sizes{.experts = 8,
                                    .top_k = 2,
                                    .width = 4096,
                                    .max_tokens = 4096,
                                    .capacity = 10'240,
                                    .dtype = sl::DType::bfloat16};
constexpr sl::Index choices = sizes.max_tokens * sizes.top_k;

using Rows = sl::Buffer<sl::bf16>;

/// Its experts are the identity and its weights add up to 1, so the output must be the input.
struct Layer {
  Layer(sl::Group<> const& world, bool has_groups_memory)
      : dispatcher{world, sizes},
        rows{has_groups_memory ? world.allocate<sl::bf16>(sizes.capacity * sizes.width)
                               : Rows{sizes.capacity * sizes.width, {}}} {
    sl::RandomKey const key = sl::RandomKey{0, "experts"}.fork(world.rank());
    for (sl::Index i = 0; i < tokens.size(); ++i) tokens.data()[i] = sl::bf16{key.uniform(i)};
    for (sl::Index i = 0; i < choices; i += 2) {
      ids[i] = static_cast<int>(key.bits(i) % 8);
      ids[i + 1] = static_cast<int>((ids[i] + 1 + key.bits(i + 1) % 7) % 8);
    }
  }

  void route_and_dispatch() {
    dispatcher.route(routing, ids);
    dispatcher.dispatch(routing, tokens, rows);
  }

  void report(benchmark::State& state) const {
    if (std::memcmp(output.data(), tokens.data(), tokens.bytes()) != 0)
      state.SkipWithError("the output is wrong");
  }

  sl::ExpertDispatcher<> dispatcher;
  sl::ExpertRouting<> routing = dispatcher.make_routing();
  Rows rows;
  Rows tokens{sizes.max_tokens * sizes.width, {}};
  Rows output{tokens.size(), {}};
  std::vector<int> ids = std::vector<int>(choices);
  std::vector<float> weights = std::vector<float>(choices, 0.5F);
};

void add_layers(sl::Group<>& world, bench::Ranks const& ranks) {
  for (bool const has_groups_memory : {true, false}) {
    auto const forward = [&, has_groups_memory](benchmark::State& state) {
      Layer layer{world, has_groups_memory};
      bench::time_together(state, ranks, 2, [&] {
        layer.route_and_dispatch();
        layer.dispatcher.combine(layer.routing, layer.rows, layer.weights, layer.output);
      });
      layer.report(state);
      // Each call reads or writes each token once, and each of its rows once.
      state.counters["bytes"] = static_cast<double>(2 * (1 + sizes.top_k) * layer.tokens.bytes());
    };
    bench::add(has_groups_memory ? "forward" : "staged", 15, forward);
  }
  bench::add("training", 15, [&](benchmark::State& state) {
    Layer layer{world, true};
    Rows const kept{choices * sizes.width, {}};
    std::vector<float> weight_gradient(choices);
    bench::time_together(state, ranks, 2, [&] {
      auto& [dispatcher, routing, rows, tokens, output, ids, weights] = layer;
      layer.route_and_dispatch();
      dispatcher.combine_and_keep(routing, rows, weights, output, kept);
      dispatcher.combine_backward(routing, output, weights, kept, rows, weight_gradient);
      dispatcher.dispatch_backward(routing, rows, output);
    });
    layer.report(state);
  });
  bench::add_streaming(ranks);
}

}  // namespace

int main(int argc, char** argv) { return bench::run_on_two_ranks(argc, argv, add_layers); }
