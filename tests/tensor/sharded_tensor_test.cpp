#include <shardlib/tensor/create.hpp>

#include <sstream>
#include <vector>

#include "support/layouts.hpp"

namespace {

using test::check_holds_positions;
using test::for_each_value;
using test::Group;
using test::Index;
using test::Position;

}  // namespace

TEST_CASE("a sharded tensor holds each element once, whatever its shape and spec") {
  test::on_each_rank_count([](Group& world) {
    using Chunked = sl::ShardedTensor<Index, sl::ChunkSpec, test::Place>;
    for (sl::Shape const& shape : {sl::Shape{6}, {1, 17}, {}, {0, 8}, {5, 3, 4}}) {
      check_holds_positions(Chunked{world, {}, shape, Position{}});
    }
    check_holds_positions(Chunked{world, {.dim = -2}, {5, 3, 4}, Position{}, {.shared = true}});
    check_holds_positions(sl::create<Index>(world, test::BlockCyclic{2}, {5, 70}, Position{}));
    check_holds_positions(sl::create<Index>(world, sl::ReplicatedSpec{}, {3, 2}, Position{}));

    auto const check_filled = [](auto const& tensor, auto expected) {
      for_each_value(tensor, [&](Index, auto value) { CHECK(value == expected); });
    };
    check_filled(sl::ones<sl::bf16>(world, sl::ChunkSpec{}, {10, 20}), 1.0F);
    check_filled(sl::zeros<float>(world, sl::ChunkSpec{}, {10, 20}), 0.0F);
    check_filled(sl::full<Index>(world, sl::ChunkSpec{}, {7}, (Index{1} << 60) + 1),
                 (Index{1} << 60) + 1);
    check_filled(sl::ones<bool>(world, sl::ChunkSpec{}, {9}), true);
    check_filled(sl::full<double>(world, sl::ReplicatedSpec{}, {}, 0.1), 0.1);
    CHECK(sl::empty<float>(world, sl::ChunkSpec{}, {10, 20}).boxes_of(0).front().sizes[1] == 20);
  });
}

TEST_CASE("`ones` fills the boxes of an enumerable spec, however unevenly they are placed") {
  test::on_each_rank_count([](Group& world) {
    int const last = world.size() - 1;
    std::vector<sl::ShardMetadata> const shards{{{{0, 0}, {3, 5}}, last},
                                                {{{0, 5}, {3, 2}}, 0},
                                                {{{3, 0}, {8, 1}}, last / 2},
                                                {{{3, 1}, {8, 6}}, last}};
    auto const tensor = sl::ones<float>(world, sl::EnumerableSpec{shards}, {11, 7});
    std::vector<sl::Box> expected;
    for (auto const& shard : shards) {
      if (shard.placement.rank == world.rank()) expected.push_back(shard.box);
    }
    std::vector<sl::Box> held;
    for (auto const& shard : tensor.local_shards()) {
      held.push_back(shard.box);
      CHECK(shard.view.shape() == shard.box.sizes);
      CHECK(std::ranges::count(test::download(world, shard.view), 1.0F) == shard.box.numel());
    }
    CHECK(held == expected);
  });
}

TEST_CASE("random values depend on the seed and the name, and never on the sharding") {
  test::SharedArray<float> const alone{30};
  auto const visit = [](Group& world, int dim, sl::TensorOptions const& options, auto check) {
    for_each_value(sl::randn<float>(world, sl::ChunkSpec{dim}, {5, 3}, options), check);
    for_each_value(sl::rand<float>(world, sl::ChunkSpec{dim}, {5, 3}, options),
                   [&](Index i, float value) { check(15 + i, value); });
  };
  test::once_on_ranks(1, [&](Group& world) {
    visit(world, 0, {.name = "a", .seed = 7}, [&](Index i, float value) { alone[i] = value; });
  });
  test::on_each_rank_count([&](Group& world) {
    auto const same = [&](Index i, float value) { CHECK(value == alone[i]); };
    auto const other = [&](Index i, float value) { CHECK(value != alone[i]); };
    visit(world, 0, {.name = "a", .seed = 7}, same);
    visit(world, 1, {.name = "a", .seed = 7}, same);
    visit(world, 0, {.name = "b", .seed = 7}, other);
    visit(world, 0, {.name = "a", .seed = 8}, other);
  });
}

TEST_CASE("a tensor adopts the caller's memory, and bad layouts fail on every rank") {
  test::once_on_ranks(2, [](Group& world) {
    using Chunked = sl::ShardedTensor<float, sl::ChunkSpec, test::Place>;
    auto const memory = test::upload(world, std::vector<float>(9));
    std::span const fitting{memory.data(), std::size_t{world.rank() == 0 ? 9U : 6U}};
    auto const tensor = Chunked::adopt(world, {}, {5, 3}, {fitting});
    CHECK(tensor.local_shards()[0].view.data() == memory.data());
    CHECK(tensor.local_shards()[0].box.offsets == sl::Shape{3 * world.rank(), 0});

    using test::check_throws;
    check_throws<sl::ShapeError>([&] { Chunked::adopt(world, {}, {5, 3}, {{memory.data(), 9}}); },
                                 {"rank 1 failed", "has 9 elements, but needs 6"});
    check_throws<sl::MismatchError>(
        [&] { sl::randn<float>(world, sl::ChunkSpec{}, {5}, {.seed = 7U + world.rank()}); },
        {"seed 7", "seed 8"});
    check_throws<sl::ShapeError>([&] { sl::zeros<float>(world, sl::ChunkSpec{2}, {5, 3}); },
                                 {"dimension 2", "-2 to 1"});
    check_throws<sl::MismatchError>(
        [&] { sl::zeros<float>(world, sl::ChunkSpec{world.rank()}, {5, 3}); },
        {"dimension 0", "dimension 1"});
    check_throws<sl::ShapeError>([&] { sl::zeros<float>(world, sl::ChunkSpec{-3}, {5, 3}); },
                                 {"dimension -3"});
    check_throws<sl::MismatchError>(
        [&] {
          world.rank() == 0 ? void(sl::zeros<float>(world, sl::ChunkSpec{}, {5}))
                            : void(sl::zeros<int>(world, sl::ChunkSpec{}, {5}));
        },
        {"float32", "int32"});
    auto const zeros = [&](auto const& spec, sl::Shape const& shape) {
      return [&world, spec, shape] { sl::zeros<float>(world, spec, shape); };
    };
    sl::EnumerableSpec const halves{{{{0, 0}, {2, 3}}, 0}, {{{2, 0}, {2, 3}}, 1}};
    zeros(halves, {4, 3})();
    check_throws<sl::ShapeError>(zeros(halves, {5, 3}), {"hold 12 elements", "has 15"});
    check_throws<sl::ShapeError>(zeros(halves, {3, 3}), {"[2, 3] at [2, 0] on rank:1", "[3, 3]"});
    check_throws<sl::ShapeError>(zeros(halves, {12}), {"does not lie in"});
    check_throws<sl::ShapeError>(zeros(sl::MeshSpec{{2, 2}, {0, 1}}, {4, 4}), {"2 places"});
    check_throws<sl::UsageError>(zeros(sl::ChunkSpec{0, {0, 2}}, {4}), {"rank:2", "to rank:1"});
    check_throws<sl::UsageError>(zeros(sl::ChunkSpec{0, {"cpu"}}, {4}), {"names no rank"});
    check_throws<sl::UsageError>(zeros(sl::ChunkSpec{0, {0, "rank:1/cuda:77"}}, {4}),
                                 {"rank 1 failed", "cuda:77"});
    check_throws<sl::MismatchError>(zeros(test::BlockCyclic{1 + world.rank()}, {4, 4}),
                                    {"[1, 4]", "[2, 4]"});
  });
}

TEST_CASE("every rank knows every shard, and a layout prints") {
  static_assert(sl::is_sharded_tensor_v<sl::ShardedTensor<int, sl::MeshSpec, test::Place> const&>);
  static_assert(!sl::is_sharded_tensor_v<sl::TensorView<int>>);
  test::once_on_ranks(4, [](Group& world) {
    auto const tensor = sl::zeros<float>(world, sl::ChunkSpec{1, {3, 1, 3}}, {10, 20},
                                         {.name = "w", .requires_grad = true});
    CHECK(tensor.local_shards().size() == std::array{0U, 1U, 0U, 2U}[world.rank()]);
    sl::TensorMetadata const metadata = tensor.metadata();
    CHECK(metadata.requires_grad);
    CHECK(metadata.shards.size() == 3);
    CHECK(metadata.shards[2].box == sl::Box{{0, 14}, {10, 6}});
    std::string const owner = to_string(metadata.shards[2].placement);
    CHECK(owner.starts_with(test::Place::memory == sl::Memory::device ? "rank:3/cuda:"
                                                                      : "rank:3/cpu"));
    CHECK(sl::zeros<float>(world, sl::ChunkSpec{0, {owner}}, {2}).boxes_of(3).size() == 1);

    std::ostringstream text;
    text << sl::zeros<int>(world, sl::MeshSpec{{2, 2}, {sl::MeshSpec::replicate, 1}}, {10, 5});
    CHECK(text.str().starts_with("'tensor' int32 [10, 5] in "));
    CHECK(
        text.str().ends_with("\n"
                             "       0:3         3:5\n"
                             "     +-----------+-----------+\n"
                             "0:10 | ranks 0,2 | ranks 1,3 |\n"
                             "     +-----------+-----------+\n"));
    for (sl::Shape const& shape : {sl::Shape{}, {0, 3}, {7}, {5, 3, 4}}) {
      CHECK((to_string(sl::zeros<int>(world, sl::ChunkSpec{}, shape)).find("rank 0") !=
             std::string::npos) == (shape.numel() > 0));
    }
    auto const fine = sl::zeros<int>(world, test::BlockCyclic{1}, {100, 2});
    CHECK(to_string(fine).ends_with("84 more rows of shards\n"));
  });
}

TEST_CASE("a tensor is built from local shards, and a local fault reaches every rank") {
  test::once_on_ranks(3, [](Group& world) {
    using Shards = std::vector<sl::LocalShard<Index>>;
    auto const memory = test::upload<Index>(world, {0, 1, 4, 5, 2, 3});
    auto const row = [&](Index at, Index first) {
      return sl::LocalShard<Index>{{memory.data() + at, {1, 2}}, {{first, 0}, {1, 2}}};
    };
    Shards const sound =
        std::array{Shards{row(0, 0), row(2, 2)}, Shards{}, Shards{row(4, 1)}}[world.rank()];
    auto const tensor = sl::from_local_shards(world, {3, 2}, sound);
    check_holds_positions(tensor);
    CHECK((sound.empty() || tensor.local_shards()[0].view.data() == sound[0].view.data()));

    auto const with = [&](Shards const& odd, sl::Shape const& shape = {3, 2}, bool grad = false) {
      return [=, &world] {
        if (world.rank() != 1) return void(sl::from_local_shards(world, {3, 2}, sound));
        sl::from_local_shards(world, shape, odd, {.requires_grad = grad});
      };
    };
    using test::check_throws;
    check_throws<sl::ShapeError>(with({row(0, 2)}), {"on rank:0", "on rank:1", "overlap"});
    check_throws<sl::ShapeError>(with({{{memory.data(), {2}}, {{0, 0}, {1, 2}}}}),
                                 {"rank 1", "[2]"});
    check_throws<sl::ShapeError>(with({}, {4, 2}), {"rank 1", "hold 6", "has 8"});
    check_throws<sl::MismatchError>(with({}, {3, 2}, true), {"requires_grad"});
    check_throws<sl::ShapeError>([&] { sl::from_local_shards(world, {3}, Shards{}); }, {"no rank"});
  });
}
