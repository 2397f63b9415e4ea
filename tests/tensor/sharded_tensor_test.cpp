#include <shardlib/tensor/create.hpp>
#include <shardlib/tensor/shard_io.hpp>

#include <numeric>
#include <vector>

#include "support/harness.hpp"

namespace {

using test::Group;
using test::Index;

/// Deals rows to ranks in turn, so a rank has several boxes or none.
struct DealRows {
  [[nodiscard]] std::vector<sl::Box> boxes(sl::Shape const& shape, int rank, int ranks) const {
    std::vector<sl::Box> own;
    for (Index row = rank; row < shape[0]; row += ranks) own.push_back({{row, 0}, {1, shape[1]}});
    return own;
  }
};

struct Position {
  SHARDLIB_HOST_DEVICE Index operator()(sl::RandomKey /*key*/, Index i) const { return i; }
};

/// Calls `visit(position in the tensor, value)` for each element that this rank holds.
template <class T, class Spec, class Visit>
void for_each_element(sl::ShardedTensor<T, Spec, test::Place> const& tensor, Visit visit) {
  for (sl::Shard const& shard : tensor.shards()) {
    sl::detail::read_shard(tensor.group(), shard, tensor.group().stream(),
                           [&](sl::Range run, void const* data) {
                             for (Index i = 0; i < run.size(); ++i)
                               visit(run.begin + i, static_cast<T const*>(data)[i]);
                           });
  }
}

template <class Tensor>
void check_holds_positions(Tensor const& tensor) {
  Index held = 0;
  for_each_element(tensor, [&](Index position, Index value) {
    CHECK(value == position);
    ++held;
  });
  auto const all = tensor.group().host().all_gather("a test", held);
  CHECK(std::accumulate(all.begin(), all.end(), Index{0}) == tensor.shape().numel());
}

}  // namespace

TEST_CASE("a sharded tensor holds each element once, whatever its shape and spec") {
  test::on_each_rank_count([](Group& world) {
    using Chunked = sl::ShardedTensor<Index, sl::ChunkSpec, test::Place>;
    for (sl::Shape const& shape : {sl::Shape{6}, {1, 17}, {}, {0, 8}, {5, 3, 4}}) {
      check_holds_positions(Chunked{world, {}, shape, Position{}});
    }
    check_holds_positions(Chunked{world, {.dim = -2}, {5, 3, 4}, Position{}, {.shared = true}});
    check_holds_positions(
        sl::ShardedTensor<Index, DealRows, test::Place>{world, {}, {3, 70}, Position{}});

    auto const check_filled = [](auto const& tensor, auto expected) {
      for_each_element(tensor, [&](Index, auto value) { CHECK(value == expected); });
    };
    check_filled(sl::ones<sl::bf16>(world, sl::ChunkSpec{}, {10, 20}), 1.0F);
    check_filled(sl::zeros<float>(world, sl::ChunkSpec{}, {10, 20}), 0.0F);
    check_filled(sl::full<Index>(world, sl::ChunkSpec{}, {7}, (Index{1} << 60) + 1),
                 (Index{1} << 60) + 1);
    CHECK(sl::empty<float>(world, sl::ChunkSpec{}, {10, 20}).boxes_of(0).front().sizes[1] == 20);
  });
}

TEST_CASE("random values depend on the seed and the name, and never on the sharding") {
  test::SharedArray<float> const alone{30};
  auto const visit = [](Group& world, int dim, sl::TensorOptions const& options, auto check) {
    for_each_element(sl::randn<float>(world, sl::ChunkSpec{dim}, {5, 3}, options), check);
    for_each_element(sl::rand<float>(world, sl::ChunkSpec{dim}, {5, 3}, options),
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
    check_throws<sl::ShapeError>(
        [&] { sl::zeros<float>(world, sl::ChunkSpec{world.rank()}, {5, 3}); },
        {"hold 14 elements", "has 15"});
  });
}
