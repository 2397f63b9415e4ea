#include <shardlib/checkpoint/export.hpp>
#include <shardlib/checkpoint/load.hpp>
#include <shardlib/checkpoint/save.hpp>
#include <shardlib/checkpoint/tensor_files.hpp>
#include <shardlib/checkpoint/views.hpp>

#include <cstdint>
#include <vector>

#include "support/ones.hpp"

// Frozen tensors that have a dtype of their own.

namespace test {
namespace {

/// The model of `Ones`, with frozen tensors of odd sizes whose values no bf16 or float could hold.
struct Quantised {
  static std::byte block_at(Index i) { return static_cast<std::byte>(i * 37 % 251); }
  static std::int64_t index_at(Index i) { return (std::int64_t{1} << 62) + i; }
  static float scale_at(Index i) { return 1 + float(i) / (1 << 20); }

  /// A model that is `is_blank` has zeros in place of those values.
  explicit Quantised(bool is_blank = false) {
    auto const reader = [is_blank](auto value_at) {
      return [=](sl::Range range, auto values) {
        for (auto& value : values)
          value = is_blank ? decltype(value_at(0)){} : value_at(range.begin++);
      };
    };
    blocks = model.add_frozen<std::byte>("a.blocks", {19, 18}, reader(block_at));
    indices = model.add_frozen<std::int64_t>("a.indices", {45}, reader(index_at));
    scales = model.add_frozen<float>("b.scales", {77}, reader(scale_at));
    model.freeze(plain);
  }

  void check(Ones<>& ones) const {
    auto const compare = [&](auto id, auto value_at) {
      ones.fsdp.forward(ones.fsdp.unit_of(id), ones.stream, [&](auto weights) {
        auto const seen = download(ones.world, weights[id]);
        auto expected = seen;
        for (Index i = 0; auto& value : expected) value = value_at(i++);
        CHECK(weights[id].shape() == model[id].shape);
        CHECK((seen == expected));
      });
    };
    compare(blocks, block_at);
    compare(indices, index_at);
    compare(scales, scale_at);
    CHECK(ones.weight(plain) == 3);
  }

  sl::Model<> model = Ones<>::model();
  sl::TensorId plain = model.add("a.plain", {9}, sl::init::Full{3});
  sl::FrozenId<std::byte> blocks;
  sl::FrozenId<std::int64_t> indices;
  sl::FrozenId<float> scales;
};

TEST_CASE("frozen tensors of any dtype are gathered whole, beside those that train") {
  Quantised const base;
  auto const train = [&](Group& world, sl::ShardingOptions const& options) {
    Ones ones{world, options, base.model};
    ones.give(0.5, sl::Unit{1});
    ones.step();
    CHECK(ones.weight({1}) == doctest::Approx(0.5).epsilon(0.01));
    base.check(ones);
    auto const scope = ones.fsdp.keep_gathered();
    base.check(ones);
  };
  on_each_rank_count([&](Group& world) { train(world, {}); });
  once_on_ranks(4, [&](Group& world) {
    train(world, {.strategy = sl::Strategy::no_shard});
    train(world, {.strategy = sl::Strategy::hybrid_shard, .shard_ranks = 2, .check_access = true});
    train(world, {.gather_codec = sl::BlockCodec::int8, .ranks_per_host = 2});
  });
}

TEST_CASE("frozen tensors of any dtype are saved, exported and loaded bit for bit") {
  ScratchFolder const folder;
  Quantised const base;
  once_on_ranks(3, [&](Group& world) {
    Ones ones{world, {}, base.model};
    sl::save(world, folder.path() / "sharded", ones.fsdp);
    sl::save(world, folder.path() / "local", sl::LocalView{ones.fsdp});
    sl::export_weights(world, folder.path() / "export", sl::cast_to(sl::DType::float16, ones.fsdp));
  });
  sl::TensorFiles const exported{folder.path() / "export"};
  CHECK(exported.at("a.plain").dtype == sl::DType::float16);
  CHECK(exported.at("b.scales").dtype == sl::DType::float32);
  for (int const ranks : {1, 4}) {
    once_on_ranks(ranks, [&](Group& world) {
      for (std::string const name : {"sharded", "local", "export"}) {
        Ones ones{world, {}, Quantised{true}.model};
        if (name == "local") ones.fsdp.view() = {sl::ViewKind::local};
        sl::load(world, folder.path() / name, ones.fsdp);
        base.check(ones);
      }
    });
  }
}

TEST_CASE("a frozen tensor's own dtype counts in memory, and decides its first values") {
  once_on_ranks(2, [](Group& world) {
    sl::Model model = Ones<>::model();
    auto const noise = model.add_frozen<sl::fp16>("a.noise", {100}, sl::init::Uniform{});
    sl::TensorId const codes = model.add_frozen("a.codes", {3}, sl::DType::int8);
    auto const first_is_7 = [](auto const& tensor, sl::Range range, std::span<float> values) {
      if (tensor.name == "a.noise" && range.begin == 0) values[0] = 7;
    };
    for (bool const from_rank_0 : {false, true}) {
      sl::ShardingOptions const options{.seed = 3,
                                        .initial_values = first_is_7,
                                        .sync_module_states = from_rank_0,
                                        .copying_gather = true};
      Ones ones{world, options, model};
      sl::MemoryUse const without = Ones{world, options}.fsdp.memory();
      CHECK(ones.fsdp.memory().masters == without.masters);
      CHECK(ones.fsdp.memory().compute_copies == without.compute_copies + 192);
      CHECK(ones.fsdp.memory().gather_buffers == without.gather_buffers + 2 * 192);
      ones.fsdp.forward({1}, ones.stream, [&](auto weights) {
        auto const seen = download(world, weights[noise]);
        CHECK(seen[0] == 7);
        CHECK(seen[99] == sl::fp16{sl::RandomKey{3, "a.noise"}.uniform(99)});
        CHECK(weights.dtype_of(codes) == sl::DType::int8);
        CHECK(weights.address_of(codes) == weights[sl::FrozenId<std::int8_t>{codes}].data());
      });
    }
  });
}

TEST_CASE("what cannot work on a frozen tensor is refused by its name") {
  Quantised const base;
  once_on_ranks(2, [&](Group& world) {
    Ones ones{world, {}, base.model};
    ones.fsdp.backward({1}, ones.stream, [&](auto weights, auto gradients) {
      CHECK((weights.has(base.blocks) && !gradients.has(base.blocks)));
      check_throws<sl::UsageError>([&] { weights[sl::TensorId{base.blocks}]; },
                                   {"'a.blocks' holds uint8, not bfloat16"});
      check_throws<sl::UsageError>([&] { weights[base.scales]; },
                                   {"'b.scales' is not in unit 'a'"});
      check_throws<sl::UsageError>([&] { gradients[base.plain]; }, {"'a.plain' is frozen"});
      check_throws<sl::UsageError>([&] { ones.fsdp.mark_unused(base.indices, ones.stream); },
                                   {"'a.indices' is frozen"});
    });

    auto const nines = [](auto const&, sl::Range, std::span<float> values) {
      std::ranges::fill(values, 9.0F);
    };
    for (bool const from_rank_0 : {false, true}) {
      check_throws<sl::UsageError>(
          [&] {
            Ones{world, {.initial_values = nines, .sync_module_states = from_rank_0}, base.model};
          },
          {"floats for 'a.", "add_frozen"});
    }
    sl::Model model = Ones<>::model();
    model.add_frozen("codes", {3}, world.rank() == 0 ? sl::DType::int8 : sl::DType::uint8);
    check_throws<sl::MismatchError>([&] { Ones{world, {}, model}; }, {"of int8", "of uint8"});
  });
}

}  // namespace
}  // namespace test
