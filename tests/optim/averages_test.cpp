#include <shardlib/checkpoint/state_dict.hpp>
#include <shardlib/optim/best_state.hpp>
#include <shardlib/optim/ema.hpp>

#include <limits>
#include <stdexcept>

#include "support/ones.hpp"

namespace {

using test::Group;
using Weights = test::Ones<test::ExactFp32>;

auto move_to(Weights& ones, float weight) {
  ones.give(ones.weight() - weight);
  return sl::step(ones.sgd, sl::NoClip{}, ones.stream);
}

}  // namespace

TEST_CASE("an EMA follows its definition, and stays put when a step is skipped") {
  test::on_ranks(3, [](Group& world) {
    Weights ones{world};
    move_to(ones, 0);
    sl::Ema unbiased{ones.fsdp, {.decay = 0.5}};
    sl::Ema plain{ones.fsdp, {.decay = 0.5, .unbiased = false, .offload_to_host = true}};
    sl::Ema sparse{ones.fsdp, {.decay = 0.5, .unbiased = false, .every = 2}};
    auto const follow = [&](float weight) {
      auto const step = move_to(ones, weight);
      for (auto* const each : {&unbiased, &plain, &sparse}) each->update(step);
    };
    auto const seen = [&](auto& ema) {
      return ema.swapped_in(ones.stream, [&] { return ones.weight(); });
    };
    follow(2);
    CHECK((seen(unbiased) == 2 && seen(plain) == 1 && seen(sparse) == 0));
    follow(std::numeric_limits<float>::infinity());
    CHECK(seen(plain) == 1);
    follow(4);
    CHECK(seen(unbiased) == doctest::Approx(10.0 / 3));
    CHECK((seen(plain) == 2.5 && seen(sparse) == 2 && ones.weight() == 4));
    test::check_throws<sl::UsageError>([&] { sl::Ema{ones.fsdp, {.decay = 1}}; }, {"decay 1"});
  });
}

TEST_CASE("a swap gives back the training bits, of weights and buffers, even after an exception") {
  test::on_ranks(2, [](Group& world) {
    sl::Model model = Weights::model();
    sl::TensorId const id = model.add_buffer("mean", {1}, sl::init::Full{2});
    test::Ones<> ones{world, {}, model};
    sl::Ema ema{ones.fsdp};
    ones.give(-0x1p-10F);
    ones.step();
    auto const buffer = ones.fsdp.buffer<float>(id);
    test::upload(world, buffer.data(), std::vector{3.0F});
    auto const fail = [&] {
      CHECK(test::download(world, buffer)[0] == 2);
      test::check_throws<sl::UsageError>([&] { ema.update(ones.stream); }, {"swapped in"});
      throw std::domain_error{"evaluation"};
    };
    CHECK_THROWS_AS(ema.swapped_in(ones.stream, fail), std::domain_error);
    CHECK(test::first_of<float>(ones.fsdp, "top") == 1 + 0x1p-10F);
    CHECK(test::download(world, buffer)[0] == 3);
  });
}

TEST_CASE("buffers are averaged too, and the best average can be taken whole") {
  test::once_on_ranks(2, [](Group& world) {
    sl::Model model = Weights::model();
    sl::TensorId const id = model.add_buffer("mean", {1}, sl::init::Zeros{});
    Weights ones{world, {}, model};
    sl::Ema ema{ones.fsdp, {.unbiased = false}};
    sl::BestState best{ones.fsdp};
    test::upload(world, ones.fsdp.buffer<float>(id).data(), std::vector{3000.0F});
    ema.update(move_to(ones, 1001));
    CHECK(ema.swapped_in(ones.stream, [&] { return best.offer(1.0, ones.stream); }));
    sl::StateDict const whole =
        sl::state_dict(world, sl::FullView({.rank0_only = true, .offload_to_host = true}, best));
    if (world.rank() != 0) return;
    CHECK(whole.tensors.at("top.best").view<float>()[129] == doctest::Approx(2));
    CHECK(whole.tensors.at("mean.best").view<float>()[0] == doctest::Approx(3));
  });
}

TEST_CASE("the best state keeps the later of equals, unrounded unless asked") {
  test::on_ranks(2, [](Group& world) {
    Weights ones{world};
    sl::BestState exact{ones.fsdp};
    sl::BestState rounded{ones.fsdp, {.dtype = sl::DType::bfloat16, .higher_is_better = true}};
    CHECK(!exact.metric(ones.stream));
    float const odd = 2 + 0x1p-10F;
    auto const offer = [&](float weight, std::optional<double> metric) {
      move_to(ones, weight);
      return exact.offer(metric, ones.stream);
    };
    CHECK(offer(3, 1.0));
    CHECK(offer(odd, 1.0 + world.rank()));
    CHECK(rounded.offer(std::nullopt, ones.stream));
    CHECK(!offer(5, 1.5));
    CHECK(!offer(6, std::numeric_limits<double>::quiet_NaN()));
    CHECK(exact.metric(ones.stream) == 1);
    CHECK(rounded.swapped_in(ones.stream, [&] { return ones.weight(); }) == 2);
    CHECK(ones.weight() == 6);
    CHECK(exact.shards().front().memory == test::Host::memory);
    exact.restore(ones.stream);
    CHECK(ones.weight() == odd);
  });
}
