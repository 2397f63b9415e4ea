#include <shardlib/comm/launch.hpp>

#include <csignal>

#include "parallel/expert_layer.hpp"

// On CPUs only.

TEST_CASE("dispatch and combine have the same bits in every instruction set") {
  test::once_on_ranks(1, [](test::Group& world) {
    auto const run = [&](sl::Simd simd) {
      test::Stream const stream{simd};
      test::check_experts(world, {.width = 4181, .base_tokens = 1, .accumulates = true}, stream);
      test::check_experts(world, {.experts = 19, .top_k = 17, .width = 70}, stream);
      return test::check_experts<sl::bf16, sl::bf16, sl::bf16>(
          world, {.width = 600, .accumulates = true}, stream);
    };
    std::vector<float> const scalar = run(sl::Simd::scalar);
    for (sl::Simd const simd : {sl::Simd::portable, sl::Simd::avx2, sl::Simd::avx512}) {
      if (simd <= sl::best_simd()) CHECK(test::same_bits(run(simd), scalar));
    }
  });
}

TEST_CASE("rows that are too many for the caches are written around them") {
  sl::launch(2, [](sl::Group<>& world) {
    constexpr sl::Index tokens = 64;
    constexpr sl::Index width = (1 << 16) + 8;
    sl::ExpertDispatcher dispatcher{world, {2, 2, width, tokens, 2 * tokens, sl::DType::bfloat16}};
    sl::ExpertRouting routing = dispatcher.make_routing();
    std::vector<int> ids(2 * tokens);
    for (sl::Index i = 0; i < tokens; ++i) ids[2 * i + i % 2] = 1;
    sl::Buffer<sl::bf16> const x{tokens * width, {}};
    for (int i = world.rank(); sl::bf16 & value : x)
      value.bits = static_cast<std::uint16_t>(0x3000 + i++ % 8191);
    std::vector<float> const halves(2 * tokens, 0.5F);
    sl::Buffer<sl::bf16> const y{x.size(), {}};
    sl::Buffer<sl::bf16> const kept{2 * x.size(), {}};
    auto const rows = world.allocate<sl::bf16>(kept.size());

    dispatcher.route(routing, ids);
    dispatcher.dispatch(routing, x, rows);
    dispatcher.combine_and_keep(routing, rows, halves, y, kept);
    CHECK(std::memcmp(x.data(), y.data(), y.bytes()) == 0);
    CHECK(std::memcmp(x.data(), kept.data() + y.size(), y.bytes()) == 0);
    dispatcher.combine_backward(routing, x, halves, kept, rows, std::vector<float>(halves.size()));
    sl::Buffer<float> const wide{x.size(), {}};
    dispatcher.dispatch_backward(routing, rows, wide);
    CHECK(std::equal(x.begin(), x.end(), wide.begin()));
  });
}

TEST_CASE("a dispatch names a rank that has died, and ranks that give different routings") {
  auto const dispatch_after = [](int (*routing_of)(int)) {
    sl::launch(3, {.ranks_as = sl::RanksAs::processes}, [&](sl::Group<>& world) {
      sl::ExpertDispatcher dispatcher{world, {3, 1, 1, 1, 3}};
      std::array routings{dispatcher.make_routing(), dispatcher.make_routing()};
      for (auto& routing : routings) dispatcher.route(routing, std::array{world.rank()});
      auto const rows = world.allocate<float>(3);
      dispatcher.dispatch(routings.at(routing_of(world.rank())), std::array{1.0F}, rows);
    });
  };
  auto const dies = [](int rank) { return rank == 1 ? std::raise(SIGKILL) : 0; };
  test::check_throws<sl::Error>([&] { dispatch_after(dies); }, {"rank 1"});
  auto const differs = [](int rank) { return rank / 2; };
  test::check_throws<sl::MismatchError>([&] { dispatch_after(differs); },
                                        {"dispatch of routing 1", "dispatch of routing 2"});
}
