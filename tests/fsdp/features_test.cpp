#include <shardlib/checkpoint/export.hpp>
#include <shardlib/checkpoint/load.hpp>
#include <shardlib/checkpoint/save.hpp>
#include <shardlib/checkpoint/views.hpp>

#include <cmath>
#include <vector>

#include "support/ones.hpp"

namespace {

using test::check_throws;
using test::first_of;
using test::Group;
using test::Index;
using FloatOnes = test::Ones<test::ExactFp32>;

sl::ShardingOptions two_by_two_options() {
  return {.strategy = sl::Strategy::hybrid_shard, .shard_ranks = 2};
}

}  // namespace

TEST_CASE("hybrid replicas count once in a norm, and their mean cannot overflow fp16") {
  test::ScratchFolder const folder;
  test::on_ranks(4, [&](Group& world) {
    test::Ones<sl::MixedPrecision<sl::fp16, sl::fp16, sl::Native>> ones{world,
                                                                        two_by_two_options()};
    CHECK(ones.fsdp.shard_ranks() == 2);
    ones.give(40000, {.weight = 100});
    CHECK(ones.step().grad_norm == doctest::Approx(40000 * std::sqrt(130)));
    sl::save(world, folder.path() / "hybrid", ones.fsdp);
    FloatOnes other{world};
    sl::load(world, folder.path() / "hybrid", other.fsdp);
    CHECK(other.weight() == -39999);
  });
}

TEST_CASE("no_sync weighs each micro-batch, and sums in fp32") {
  test::on_ranks(2, [](Group& world) {
    test::Ones<> ones{world};
    std::size_t const before = ones.fsdp.memory().total();
    {
      auto const scope = ones.fsdp.no_sync();
      for (int pass = 0; pass < 511; ++pass) ones.give(1);
    }
    ones.give(1);
    CHECK(ones.step().total_weight == 1024);
    CHECK(ones.weight() == 0);
    CHECK(ones.fsdp.memory().total() == before + 4 * 256 * sizeof(float));

    {
      auto const scope = ones.fsdp.no_sync();
      ones.give(world.rank() == 0 ? 8 : 0, {.weight = world.rank() == 0 ? 1.0F : 3.0F});
    }
    ones.fsdp.begin_backward_pass({.weight = 2}, ones.stream);
    ones.give(2, sl::Unit{1});  // the root's sum is left for the step
    ones.step();
    CHECK((ones.weight() == -1 && ones.weight({1}) == 0));

    auto const scope = ones.fsdp.no_sync();
    ones.give(100, {.weight = 1});
    sl::discard(ones.sgd, ones.stream);
    ones.give(1, {.weight = 1});
    ones.step();
    CHECK(ones.weight() == -2);
  });
}

TEST_CASE("a tensor that nobody uses stays put, and one that one rank uses is averaged") {
  test::on_ranks(2, [](Group& world) {
    FloatOnes ones{world, {.overwrites_gradients = true}};
    auto const pass_over = [&] {
      ones.fsdp.backward({}, ones.stream,
                         [&](auto, auto) { ones.fsdp.mark_unused({0}, ones.stream); });
    };
    world.rank() == 0 ? ones.give(2) : pass_over();
    ones.step();
    CHECK(ones.weight() == 0);

    sl::AdamW adamw{ones.fsdp, {.lr = 1, .weight_decay = 0.1}};
    ones.give(0, sl::Unit{1});
    pass_over();
    sl::step(adamw, sl::NoClip{}, ones.stream);
    CHECK(ones.weight({1}) == doctest::Approx(0.9));  // a gradient of zero does decay
    CHECK(ones.weight({2}) == 1);
    CHECK(first_of<Index>(adamw, "adamw.updates.a") == 1);
    CHECK(first_of<Index>(adamw, "adamw.updates.top") == 0);

    ones.give(5, sl::Unit{2});
    sl::step(adamw, sl::NoClip{}, ones.stream);
    CHECK(ones.weight({2}) == doctest::Approx(-0.1));  // Adam's first step is the rate itself
  });
}

TEST_CASE("train, freeze, save, load and unfreeze leaves the moments whole") {
  test::ScratchFolder const folder;
  test::once_on_ranks(2, [&](Group& world) {
    FloatOnes ones{world};
    sl::AdamW adamw{ones.fsdp, {.lr = 0.5, .weight_decay = 0.1}};
    ones.give(2);
    sl::step(adamw, sl::NoClip{}, ones.stream);
    float const trained = ones.weight();
    ones.fsdp.set_frozen(sl::name_contains("top"));
    ones.give(std::numeric_limits<float>::quiet_NaN());
    CHECK(!sl::step(adamw, sl::NoClip{}, ones.stream).read().skipped);
    sl::save(world, folder.path() / "frozen", {ones.fsdp, adamw});

    FloatOnes later{world};
    sl::AdamW resumed{later.fsdp, {.lr = 0.5, .weight_decay = 0}};
    sl::load(world, folder.path() / "frozen", {later.fsdp, resumed});
    CHECK(later.weight() == trained);
    CHECK(first_of<float>(resumed, "top.exp_avg") == doctest::Approx(0.2));
    later.fsdp.set_frozen({});
    later.give(2);
    sl::step(resumed, sl::NoClip{}, later.stream);
    CHECK(later.weight() == doctest::Approx(trained - 0.5));
    check_throws<sl::MismatchError>(
        [&] { later.fsdp.set_frozen(sl::name_contains(world.rank() == 0 ? "a" : "b")); },
        {"what is frozen", "'a'", "'b'"});
  });
}

TEST_CASE("a frozen tensor keeps only its compute copy, and is exported with the buffers") {
  test::ScratchFolder const folder;
  test::on_ranks(3, [&](Group& world) {
    sl::Model model = FloatOnes::model();
    sl::TensorId const frozen = model.add("a.frozen", {200}, sl::init::Full{3});
    sl::TensorId const mask = model.add_buffer("a.mask", {5}, sl::init::Full{7});
    sl::TensorId const mean = model.add_buffer("mean", {3}, sl::init::Zeros{}, {.averaged = true});
    model.freeze(frozen);
    test::Ones<> ones{world, {.buffer_dtype = sl::DType::float16}, model};
    CHECK(ones.fsdp.memory().masters == 4 * 64 * 4);
    CHECK(ones.fsdp.memory().compute_copies == (4 * 64 + 128) * 2);
    CHECK(ones.weight(frozen) == 3);
    ones.fsdp.backward({1}, ones.stream, [&](auto /*parameters*/, auto gradients) {
      check_throws<sl::UsageError>([&] { gradients[frozen]; }, {"frozen"});
    });
    ones.step();

    auto const running = ones.fsdp.buffer<sl::fp16>(mean);
    test::upload(world, running.data(), std::vector(3, sl::fp16{world.rank() == 0 ? 1.0F : 4.0F}));
    ones.give(1, {.weight = world.rank() == 2 ? 0.0F : 1.0F});
    ones.step();
    CHECK(test::download(world, running).back() == 2.5);  // rank 2 had no data
    check_throws<sl::UsageError>([&] { return ones.fsdp.buffer<float>(mask); },
                                 {"'a.mask' holds float16"});

    sl::export_weights(world, folder.path(), ones.fsdp);
    sl::save(world, folder.path() / "local", sl::LocalView{ones.fsdp});
    auto const nines = [](auto const&, sl::Range, std::span<float> values) {
      std::ranges::fill(values, 9.0F);
    };
    for (bool const is_local : {false, true}) {
      FloatOnes other{world, {.initial_values = nines}, model};
      is_local ? sl::load(world, folder.path() / "local", sl::LocalView{other.fsdp})
               : sl::load(world, folder.path() / "model.safetensors", other.fsdp);
      CHECK(other.weight(frozen) == 3);
      CHECK(test::download(world, other.fsdp.buffer<float>(mask)) == std::vector(5, 7.0F));
    }

    if (world.rank() == 1) model.freeze({2});
    check_throws<sl::MismatchError>([&] { FloatOnes{world, {}, model}; }, {"frozen 'b'"});
  });
}

TEST_CASE("sync_module_states takes rank 0's seed and values") {
  test::once_on_ranks(3, [](Group& world) {
    sl::Model model = FloatOnes::model();
    sl::TensorId const buffer = model.add_buffer("noise", {2}, sl::init::Uniform{});
    FloatOnes seeded{world, {.seed = 7U + world.rank(), .sync_module_states = true}, model};
    float const drawn = sl::RandomKey{7, "noise"}.uniform(1);
    CHECK(test::download(world, seeded.fsdp.buffer<float>(buffer))[1] == drawn);

    sl::ShardingOptions options{.sync_module_states = true};
    if (world.rank() == 0) {
      options.initial_values = [](auto const& /*tensor*/, sl::Range range,
                                  std::span<float> values) {
        for (float& value : values) value = static_cast<float>(range.begin++);
      };
    }
    FloatOnes read{world, options, model};
    read.fsdp.forward({2}, read.stream, [&](auto parameters) {
      std::vector<float> const seen = test::download(world, parameters[{2}]);
      CHECK((seen[63] == 63 && seen[64] == 64 && seen[129] == 129));
    });
    CHECK(test::download(world, read.fsdp.buffer<float>(buffer))[1] == 1);
  });
}

TEST_CASE("while units are kept gathered, one rank can run alone, and nothing can be written") {
  test::on_ranks(3, [](Group& world) {
    for (auto const strategy : {sl::Strategy::full_shard, sl::Strategy::shard_grad_op}) {
      for (bool const copying : {false, true}) {
        test::Ones<> ones{
            world, {.strategy = strategy, .limit_all_gathers = 1, .copying_gather = copying}};
        ones.give(3, sl::Unit{2});
        ones.step();
        {
          auto const scope = ones.fsdp.keep_gathered();
          world.synchronize(sl::detail::gather_stream_of(world));
          for (int token = 0; token < world.rank(); ++token) {
            CHECK(ones.weight({2}) + 10 * ones.weight({3}) == 8);
          }
          check_throws<sl::UsageError>([&] { ones.step(); }, {"kept gathered"});
        }
        ones.give(1, sl::Unit{3});
        ones.step();
        CHECK(ones.weight({3}) == 0);
      }
    }
  });
}

TEST_CASE("after a purge, a unit is gathered again") {
  test::once_on_ranks(2, [](Group& world) {
    FloatOnes ones{world, {.copying_gather = true}};
    CHECK(ones.weight() == 1);
    std::span const slice{static_cast<float*>(ones.fsdp.handle({}).master_slice()),
                          std::size_t(ones.fsdp.handle({}).layout().slice_size())};
    test::upload(world, slice.data(),
                 std::vector(slice.size(), 5.0F));  // behind the library's back
    world.synchronize(ones.stream);
    CHECK(ones.weight() == 1);
    ones.fsdp.purge();
    CHECK(ones.weight() == 5);
  });
}

TEST_CASE("a purge between a unit's forward and its backward is refused, on any transport") {
  test::on_ranks(2, [](Group& world) {
    test::Ones<> ones{world};
    CHECK(ones.weight() == 1);
    ones.fsdp.purge();
    ones.fsdp.begin_access(ones.stream);  // a read, such as a save, does not excuse it
    check_throws<sl::UsageError>([&] { ones.give(1); }, {"freed unit 'root'", "forward again"});
    CHECK(ones.weight() == 1);
    ones.give(1);
    ones.fsdp.purge();
    CHECK(ones.step().total_weight == 2);
    ones.give(1);
    ones.step();
    CHECK(ones.weight() == -1);
  });
}

TEST_CASE("offloaded state is in host memory, and saves and loads like any other") {
  test::ScratchFolder const folder;
  test::on_ranks(2, [&](Group& world) {
    sl::FullySharded<test::Bf16, test::Place, test::Host> offloaded{world, FloatOnes::model(),
                                                                    sl::wrap::None{}};
    sl::AdamW adamw{offloaded, {.lr = 0.25, .weight_decay = 0}};
    CHECK(offloaded.shards().back().memory == test::Host::memory);
    CHECK(adamw.shards().back().memory == test::Host::memory);
    offloaded.backward({}, world.stream(), [&](auto /*parameters*/, auto gradients) {
      test::upload(world, gradients[{3}].data(), std::vector(130, sl::bf16{1.0F}));
    });
    sl::step(adamw, sl::NoClip{}, world.stream());
    sl::save(world, folder.path() / "state", {offloaded, adamw});
    test::Ones<> plain{world};
    sl::AdamW other{plain.fsdp};
    sl::load(world, folder.path() / "state", {plain.fsdp, other});
    CHECK(plain.weight({3}) == 0.75);

    plain.give(2, sl::Unit{3});
    plain.step();
    sl::save(world, folder.path() / "state", plain.fsdp);
    sl::load(world, folder.path() / "state", offloaded);
    offloaded.forward({}, world.stream(), [&](auto parameters) {
      CHECK(test::download(world, parameters[{3}]).back() == -1.25);
    });
  });
}
