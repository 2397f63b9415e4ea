#include <shardlib/optim/sgd.hpp>

#include <limits>
#include <stdexcept>
#include <vector>

#include "support/ones.hpp"

namespace {

using test::check_throws;
using test::Group;
using test::Index;
using Sharded = sl::FullySharded<test::Bf16, test::Place>;
using Ones = test::Ones<>;

}  // namespace

TEST_CASE("micro-batches count by their weights") {
  test::on_ranks(2, [](Group& world) {
    bool const first = world.rank() == 0;
    constexpr float nan = std::numeric_limits<float>::quiet_NaN();
    for (auto const strategy : {sl::Strategy::full_shard, sl::Strategy::shard_grad_op,
                                sl::Strategy::no_shard, sl::Strategy::hybrid_shard}) {
      Ones ones{world, {.strategy = strategy}};
      auto const loss = test::upload(world, std::vector{first ? 8.0F : 4.0F, nan});
      ones.give(first ? 4 : 0, {.weight = first ? 1.0F : 3.0F, .loss = loss.data()});
      sl::StepReport const report = ones.step();
      CHECK(report.total_weight == 4);
      CHECK(report.loss == 5);
      CHECK(ones.weight() == 0);
      CHECK(ones.weight({1}) == 1);  // it had no gradient

      ones.give(first ? 4 : nan,
                {.weight = first ? 1.0F : 0.0F, .loss = loss.data() + world.rank()});
      ones.give(first ? 0 : nan, {.weight = first ? 3.0F : 0.0F});
      CHECK(ones.step().loss == 2);
      CHECK(ones.weight() == -1);

      ones.give(nan, {.weight = 0});
      CHECK(ones.step().skipped);
      CHECK(ones.step().skipped);
      CHECK(ones.weight() == -1);
    }
    Ones sums{world, {.gives_sums = true}};
    sums.give(first ? 6 : 2, {.weight = first ? 1.0F : 3.0F});
    sums.step();
    CHECK(sums.weight() == -1);
  });
}

TEST_CASE("unannounced passes weigh one each, and accumulate in fp32") {
  test::once_on_ranks(1, [](Group& world) {
    Ones ones{world};
    for (int pass = 0; pass < 512; ++pass) ones.give(1);
    CHECK(ones.step().total_weight == 512);
    CHECK(ones.weight() == 0);
    ones.give(1, sl::Unit{2});
    ones.step();
    CHECK(ones.weight() == 0);  // its old gradient is gone
  });
}

TEST_CASE("a non-finite gradient on one rank makes all skip, and is then forgotten") {
  test::on_ranks(3, [](Group& world) {
    Ones ones{world};
    ones.give(world.rank() == 2 ? std::numeric_limits<float>::infinity() : 1);
    sl::StepReport const report = ones.step();
    CHECK((report.skipped && report.updates == 0 && !sl::is_finite(report.grad_norm)));
    ones.give(3);
    CHECK(sl::measure(ones.sgd, ones.stream).read().grad_norm ==
          doctest::Approx(3 * std::sqrt(130)));
    CHECK(sl::discard(ones.sgd, ones.stream).read().skipped);
    CHECK(ones.weight() == 1);
    ones.give(3);
    CHECK(ones.step().updates == 1);
    CHECK(ones.weight() == -2);
  });
}

TEST_CASE("a skipped step leaves the moments and their count alone") {
  test::once_on_ranks(2, [](Group& world) {
    Ones ones{world};
    sl::AdamW adamw{ones.fsdp};
    for (float const gradient : {2.0F, std::numeric_limits<float>::quiet_NaN()}) {
      ones.give(world.rank() == 1 ? gradient : 2);
      CHECK(sl::step(adamw, sl::NoClip{}, ones.stream).read().skipped == std::isnan(gradient));
      CHECK(test::first_of<float>(adamw, "top.exp_avg") == doctest::Approx(0.2));
      CHECK(test::first_of<float>(adamw, "top.exp_avg_sq") / 0.004 ==
            doctest::Approx(1).epsilon(1e-4));
      CHECK(test::first_of<Index>(adamw, "adamw.updates.top") == 1);
    }
    check_throws<sl::UsageError>([&] { sl::apply(adamw, sl::NoClip{}, ones.stream); },
                                 {"`measure` first"});
  });
}

TEST_CASE("padding holds zeros, and never counts in a norm") {
  test::once_on_ranks(2, [](Group& world) {
    Ones ones{world};
    for (int step = 0; step < 2; ++step) {
      ones.fsdp.backward({}, ones.stream, [&](auto parameters, auto gradients) {
        auto const flat = test::download(world, parameters.flat());
        CHECK(std::count(flat.begin() + 130, flat.end(), 0.0F) == 256 - 130);
        std::vector values(flat.size(), sl::bf16{std::numeric_limits<float>::infinity()});
        std::fill_n(values.begin(), 130, sl::bf16{3.0F});
        test::upload(world, gradients.flat().data(), values);
      });
      CHECK(ones.step().grad_norm == doctest::Approx(3 * std::sqrt(130)));
    }
  });
}

TEST_CASE("a write to the shards is what the next forward sees") {
  // A write to a gathered copy would be lost, so the types refuse it.
  static_assert(
      std::is_same_v<decltype(std::declval<Sharded::Weights>()[{}].data()), sl::bf16 const*>);
  test::on_each_rank_count([](Group& world) {
    for (bool const copying : {false, true}) {
      Ones ones{world, {.copying_gather = copying}};
      CHECK(ones.weight() == 1);
      ones.fsdp.begin_access(ones.stream);
      for (sl::Shard const& shard : ones.fsdp.shards()) {
        test::upload(world, static_cast<float*>(shard.data), std::vector(shard.part.size(), 5.0F));
      }
      ones.fsdp.end_write(ones.stream);
      CHECK(ones.weight() == 5);
      ones.give(0.5);
      ones.step();
      CHECK(ones.weight() == 4.5);
    }
  });
}

TEST_CASE("acquires are counted, addresses are stable, and live units never share a buffer") {
  test::on_ranks(2, [](Group& world) {
    Ones ones{world};
    Sharded& fsdp = ones.fsdp;
    auto const stream = world.stream();
    sl::Unit const a = fsdp.unit("a");
    sl::Unit const c = fsdp.unit_of({3});
    auto const acquire = [&](sl::Unit unit, sl::Pass pass = sl::Pass::forward) {
      return fsdp.acquire(unit, pass, stream)[{unit.index}].data();
    };
    sl::bf16 const* const address = acquire(a);
    CHECK(acquire(a) == address);
    fsdp.release(a, stream);
    check_throws<sl::UsageError>([&] { acquire(c); }, {"units 'a' and 'c'", "limit_all_gathers"});
    check_throws<sl::UsageError>([&] { ones.step(); }, {"unit 'a' still holds"});
    fsdp.release(a, stream);
    check_throws<sl::UsageError>([&] { fsdp.release(a, stream); }, {"unit 'a' does not hold"});
    CHECK(ones.weight({3}) == 1);
    CHECK(acquire(a, sl::Pass::backward) == address);
    fsdp.release(a, stream);

    auto const own = test::upload(world, std::vector<sl::bf16>(fsdp.handle(c).layout().size()));
    auto const view = fsdp.gather_into(c, own, stream);
    CHECK(view[{3}].data() == own.data());
    CHECK(test::download(world, view[{3}]).back() == 1);
    check_throws<sl::UsageError>([&] { view[{1}]; }, {"not in unit 'c'"});

    auto const fail = [](auto... /*views*/) { throw std::domain_error{"engine"}; };
    CHECK_THROWS_AS(fsdp.backward(a, stream, fail), std::domain_error);
    ones.give(1, {.weight = 2});
    check_throws<sl::UsageError>([&] { ones.give(1); }, {"'root' has already been reduced"});
    check_throws<sl::UsageError>([&] { ones.give(1, {.weight = -1}); }, {"weight -1"});
    CHECK(!ones.step().skipped);
  });
}

TEST_CASE("each rank reads only its own initial values, and knows its memory beforehand") {
  test::once_on_ranks(3, [](Group& world) {
    Index asked = 0;
    auto const read = [&](sl::TensorInfo const& tensor, sl::Range range, std::span<float> values) {
      asked += range.size();
      std::ranges::fill(values, tensor.name == "b" ? 2.0F : 3.0F);
    };
    Ones ones{world, {.initial_values = read, .copying_gather = true}};
    CHECK(asked == 4 * (world.rank() < 2 ? 64 : 2));
    CHECK(ones.weight({2}) == 2);
    sl::MemoryUse const use = ones.fsdp.memory();
    CHECK(use.masters == 4 * 64 * 4);
    int const scratch = test::Place::memory == sl::Memory::device ? 192 * 4 + 8 : 0;
    CHECK(use.total() == 4 * 64 * (4 + 2 + 4) + 2 * 3 * 192 * 2 + scratch);
    CHECK(Sharded::memory_needed(world, Ones::model(), sl::wrap::None{},
                                 {.strategy = sl::Strategy::no_shard})
              .masters == 768 * 4);
  });
}

TEST_CASE("a set-up that cannot work fails on every rank") {
  test::once_on_ranks(2, [](Group& world) {
    auto const make = [&](sl::Shape const& shape, sl::ShardingOptions const& options = {}) {
      sl::Model model;
      model.add("w", shape, sl::init::Zeros{});
      Sharded const fsdp{world, model, sl::wrap::None{}, options};
    };
    check_throws<sl::MismatchError>([&] { make({5, 3 + world.rank()}); },
                                    {"'w' [5, 3]", "rank 1 has \"tensor 'w' [5, 4]"});
    check_throws<sl::MismatchError>([&] { make({5}, {.seed = 7U + world.rank()}); },
                                    {"seed 7", "seed 8"});
    check_throws<sl::MismatchError>([&] { make({5}, {.limit_all_gathers = 1 - world.rank()}); },
                                    {"limit_all_gathers 1", "limit_all_gathers 0"});
    check_throws<sl::UsageError>([&] { make({5}, {.limit_all_gathers = 0}); }, {"1 or more"});
    check_throws<sl::OutOfMemoryError>([&] { make({Index{1} << 44}); },
                                       {"the model", "TiB", "are free"});
    auto const fail_on_rank_0 = [](auto&&...) { throw sl::FileError{"cut short"}; };
    check_throws<sl::FileError>([&] { make({5}, {.initial_values = fail_on_rank_0}); },
                                {"cut short"});
  });
}
