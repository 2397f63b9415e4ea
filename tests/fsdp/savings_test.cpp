#include <shardlib/checkpoint/load.hpp>
#include <shardlib/checkpoint/save.hpp>

#include <algorithm>
#include <cmath>
#include <limits>

#include "support/ones.hpp"

namespace {

using sl::BlockCodec;
using test::Group;
using test::Index;

constexpr auto bf16_state = sl::DType::bfloat16;

/// Every weight after three steps of six micro-batches.
std::vector<float> trained_with(int ranks, sl::ShardingOptions const& options,
                                bool no_sync = false) {
  test::SharedArray<float> const found{static_cast<std::size_t>(test::toy_model().numel())};
  test::once_on_ranks(ranks, [&](Group& world) {
    test::ToyEngine<test::ExactFp32> toy{world, options};
    sl::Scope const mode = no_sync ? toy.fsdp.no_sync() : sl::Scope{nullptr};
    for (int step = 0; step < 3; ++step) toy.step(6, world.stream());
    toy.for_each_weight(
        [&](Index i, float weight) { found[static_cast<std::size_t>(i)] = weight; });
  });
  return {found.begin(), found.end()};
}

double mean_distance(std::vector<float> const& a, std::vector<float> const& b) {
  double sum = 0;
  for (std::size_t i = 0; i < a.size(); ++i) sum += std::abs(a[i] - b[i]);
  return sum / static_cast<double>(a.size());
}

/// E4M3 by its definition.
float e4m3(std::uint8_t code) {
  int const exponent = code >> 3 & 15;
  float const magnitude = std::ldexp(static_cast<float>((code & 7) + (exponent > 0 ? 8 : 0)),
                                     std::max(exponent, 1) - 10);
  return code >= 128 ? -magnitude : magnitude;
}

}  // namespace

TEST_CASE(
    "with no master copy, small updates add up, to the same bits on any ranks and after a resume") {
  constexpr Index length = 4099;
  test::ScratchFolder const scratch;
  test::SharedArray<float> const found{2 * length};
  auto const train = [&](int ranks, int steps, std::size_t run, bool loads) {
    test::once_on_ranks(ranks, [&](Group& world) {
      sl::Model model;
      auto const id = model.add("w", {length}, sl::init::Ones{});
      sl::FullySharded<test::ExactBf16, test::Place> fsdp{
          world,
          model,
          sl::wrap::None{},
          {.master_dtype = bf16_state, .gradient_dtype = bf16_state}};
      sl::AdamW adamw{fsdp, {.lr = 1e-3, .weight_decay = 0, .state_dtype = bf16_state}};
      sl::MemoryUse const use = fsdp.memory();
      CHECK(use.masters + use.compute_copies + use.gradients + adamw.state_bytes() <=
            8 * fsdp.handle({}).layout().slice_size());
      if (loads) sl::load(world, scratch.path() / "saved", {fsdp, adamw});
      for (int step = 0; step < steps; ++step) {
        fsdp.begin_backward_pass({world.rank() == 0 ? 3.0F : 0.0F}, world.stream());
        fsdp.backward({}, world.stream(), [&](auto /*weights*/, auto gradients) {
          test::upload(world, gradients[id].data(), std::vector(length, sl::bf16{0.7F}));
        });
        sl::step(adamw, sl::NoClip{}, world.stream());
      }
      sl::save(world, scratch.path() / "saved", {fsdp, adamw});
      fsdp.forward({}, world.stream(), [&](auto weights) {
        auto const seen = test::download(world, weights[id]);
        if (world.rank() == 0) std::ranges::copy(seen, found.data() + run * length);
      });
    });
  };
  train(1, 20, 0, false);
  train(3, 9, 1, false);
  train(2, 11, 1, true);
  CHECK(test::same_bits(found.first(length), found.last(length)));
  // Each step is a quarter of the gap to the next bf16, so rounding to nearest would stay at 1.
  CHECK(std::accumulate(found.begin(), found.end(), 0.0) / (2 * length) ==
        doctest::Approx(0.98).epsilon(3e-4));
}

TEST_CASE("a bf16 gradient shard goes on adding up past 256") {
  test::once_on_ranks(1, [](Group& world) {
    test::Ones ones{world, {.gradient_dtype = bf16_state}};
    for (int round = 0; round < 512; ++round) ones.give(1);
    CHECK(ones.step().grad_norm == doctest::Approx(std::sqrt(130.0)).epsilon(0.02));
  });
}

TEST_CASE("two levels and a host copy train as one level does") {
  auto const exact = trained_with(1, {});
  for (int const locals : {1, 2, 4}) {
    CAPTURE(locals);
    CHECK(mean_distance(trained_with(4, {.ranks_per_host = locals, .host_copy = locals != 4}),
                        exact) < 1e-7);
  }
  CHECK(mean_distance(trained_with(4, {.ranks_per_host = 2}, true), exact) < 1e-7);
  CHECK(mean_distance(
            trained_with(
                4, {.strategy = sl::Strategy::hybrid_shard, .shard_ranks = 2, .ranks_per_host = 1}),
            exact) < 1e-7);
}

TEST_CASE("codecs stay near the exact run, with the same bits on any ranks") {
  auto const exact = trained_with(1, {});
  for (auto const& [gather, gradient, limit] :
       {std::tuple{BlockCodec::int8, BlockCodec::int8, 1e-3},
        {BlockCodec::fp8, BlockCodec::int4, 4e-3}}) {
    sl::ShardingOptions options{.gather_codec = gather, .gradient_codec = gradient};
    auto const alone = trained_with(1, options);
    CHECK((mean_distance(alone, exact) > 0 && mean_distance(alone, exact) < limit));
    CHECK(test::same_bits(trained_with(3, options), alone));
    options.ranks_per_host = 2;
    CHECK(mean_distance(trained_with(4, options), exact) < limit);
  }
}

TEST_CASE("an engine can take the codes and scales of its weights") {
  for (BlockCodec const codec : {BlockCodec::int8, BlockCodec::fp8}) {
    test::on_ranks(4, [&](Group& world) {
      sl::Model model;
      auto const id = model.add("w", {7, 61}, sl::init::Normal{});
      sl::FullySharded<test::ExactFp32, test::Place> fsdp{
          world, model, sl::wrap::None{}, {.gather_codec = codec, .ranks_per_host = 2}};
      auto const size = static_cast<std::size_t>(fsdp.gathered_size({}));
      auto const codes = test::upload(world, std::vector<std::uint8_t>(size));
      auto const scales = test::upload(world, std::vector<float>(size / 64));
      fsdp.gather_codes_into({}, codes, scales, world.stream());
      auto const bytes = test::download(world, codes);
      auto const factors = test::download(world, scales);
      std::vector<float> seen;
      fsdp.forward({}, world.stream(),
                   [&](auto weights) { seen = test::download(world, weights[id]); });
      int wrong = 0;
      for (std::size_t i = 0; i < seen.size(); ++i) {
        float const exact = sl::RandomKey{0, "w"}.normal(static_cast<Index>(i));
        float const code = codec == BlockCodec::fp8
                               ? e4m3(bytes[i])
                               : static_cast<float>(static_cast<std::int8_t>(bytes[i]));
        float const step = codec == BlockCodec::fp8 ? std::abs(exact) / 8 + 1e-3F : factors[i / 64];
        wrong += seen[i] != code * factors[i / 64] || std::abs(seen[i] - exact) > 0.501 * step ||
                         factors[i / 64] > 0.04
                     ? 1
                     : 0;
      }
      CHECK(wrong == 0);
    });
  }
}

TEST_CASE("an encoded gradient keeps an overflow, and ignores its padding") {
  test::on_ranks(2, [](Group& world) {
    test::Ones<test::ExactFp32> ones{
        world, {.overwrites_gradients = true, .gradient_codec = BlockCodec::int4}};
    float const infinity = std::numeric_limits<float>::infinity();
    ones.give(world.rank() == 1 ? infinity : 1);
    CHECK(ones.step().skipped);
    ones.fsdp.backward({}, ones.stream, [&](auto /*weights*/, auto gradients) {
      std::vector<float> values(gradients.flat().size(), infinity);
      std::fill_n(values.begin(), 130, 0.25F);
      test::upload(world, gradients.flat().data(), values);
    });
    CHECK(!ones.step().skipped);
    CHECK(ones.weight() == doctest::Approx(0.75));
  });
}

TEST_CASE("savings that cannot work are refused") {
  test::once_on_ranks(2, [](Group& world) {
    auto const refused = [&](sl::ShardingOptions const& options, std::string_view cause) {
      test::check_throws<sl::UsageError>([&] { test::Ones<test::ExactFp32>{world, options}; },
                                         {cause});
    };
    refused({.master_dtype = bf16_state}, "the parameters are float32");
    refused({.gradient_dtype = sl::DType::float16}, "Use float32 or bfloat16");
    refused({.strategy = sl::Strategy::no_shard, .gradient_codec = BlockCodec::int8},
            "no unit is cut");
    refused({.ranks_per_host = 3}, "does not divide the 2 ranks");
    refused({.host_copy = true}, "Set ranks_per_host");
  });
}
