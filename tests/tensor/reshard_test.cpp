#include <shardlib/tensor/reshard.hpp>

#include <numeric>
#include <optional>

#include "support/layouts.hpp"

namespace test {
namespace {

/// What a plain loop finds in a box of a tensor of positions.
std::vector<std::int16_t> positions_of(sl::Box const& box, sl::Shape const& shape) {
  std::vector<std::int16_t> positions;
  for (Index i = 0; i < shape.numel(); ++i) {
    bool inside = true;
    Index rest = i;
    for (int dim = shape.ndim() - 1; dim >= 0; rest /= shape[dim--]) {
      Index const at = rest % shape[dim] - box.offsets[dim];
      inside = inside && at >= 0 && at < box.sizes[dim];
    }
    if (inside) positions.push_back(static_cast<std::int16_t>(i));
  }
  return positions;
}

TEST_CASE("any layout is resharded, gathered, scattered and fetched") {
  on_each_rank_count([](Group& world) {
    RandomShapes random{static_cast<unsigned>(world.size())};
    RandomShapes own{static_cast<unsigned>(100 + world.rank())};
    for (int round = 0; round < 12; ++round) {
      sl::Shape const shape = random.shape();
      INFO(to_string(shape), " in round ", round);
      sl::MoveOptions const options{round % 2 == 0 ? 112U * world.size() : 1U << 20};
      auto const from = sl::create<std::int16_t>(world, random_spec(random, shape, world.size()),
                                                 shape, Position{}, {.shared = round % 3 == 0});
      auto to = sl::reshard(from, random_spec(random, shape, world.size()), options);
      check_holds_positions(to);

      int const root = round % world.size();
      std::vector<std::int16_t> whole(world.rank() == root ? shape.numel() : 0, -1);
      sl::gather(to, whole, root, options);
      CHECK((world.rank() != root || whole == positions_of(sl::Box::whole(shape), shape)));
      auto filled = sl::zeros<std::int16_t>(world, random_spec(random, shape, world.size()), shape);
      auto const placed = upload(world, whole);
      sl::scatter(filled, {placed.data(), whole.size()}, root, options);
      check_holds_positions(filled);

      sl::Box const box = own.box_in(shape);
      std::vector<std::int16_t> part(box.numel(), -1);
      sl::fetch(from, box, part, options);
      CHECK(part == positions_of(box, shape));
      if (!sl::can_read_remote(from)) continue;
      std::ranges::fill(part, -1);
      sl::read_remote(from, box, part);
      CHECK(part == positions_of(box, shape));
    }
  });
}

TEST_CASE("a tensor on a subgroup keeps its dtype, and an equal layout stays in place") {
  once_on_ranks(4, [](Group& world) {
    auto const odd = world.split(world.rank() % 2 == 1 ? 0 : -1);
    if (!odd) return;
    auto tensor = sl::full<double>(*odd, sl::ChunkSpec{}, {3, 4}, 0.1, {.requires_grad = true});
    double const* const before = tensor.local_shards()[0].view.data();
    sl::reshard_in_place(tensor, sl::ChunkSpec{-2, {0, 1}});
    CHECK(tensor.local_shards()[0].view.data() == before);
    sl::reshard_in_place(tensor, sl::ChunkSpec{1});
    CHECK(tensor.local_shards()[0].box.sizes == sl::Shape{3, 2});
    CHECK(tensor.metadata().requires_grad);
    std::vector<double> whole(odd->rank() == 0 ? 12 : 0);
    sl::gather(tensor, whole);
    CHECK(whole == std::vector(whole.size(), 0.1));
  });
}

TEST_CASE("a remote shard is read with no help from its owner, where ranks share memory") {
  on_ranks(2, [](Group& world) {
    std::optional tensor{
        sl::create<Index>(world, sl::ChunkSpec{}, {6}, Position{}, {.shared = true})};
    std::vector<Index> values(3);
    auto const read = [&] { sl::read_remote(*tensor, tensor->metadata().shards[1].box, values); };
    if (!sl::can_read_remote(*tensor)) return check_throws<sl::UsageError>(read, {"`fetch`"});
    if (world.rank() == 1) tensor.reset();
    world.barrier(world.stream());
    if (world.rank() == 1) return;
    read();
    CHECK(values == std::vector<Index>{3, 4, 5});
  });
}

TEST_CASE("a bad argument to a move fails on every rank, and the group lives on") {
  once_on_ranks(2, [](Group& world) {
    auto tensor = sl::create<Index>(world, sl::ChunkSpec{}, {4, 2}, Position{});
    auto other = sl::zeros<Index>(world, sl::ChunkSpec{}, {2, 4});
    std::vector<Index> array(8);
    check_throws<sl::ShapeError>([&] { sl::gather(tensor, array); }, {"rank 1", "only the root"});
    check_throws<sl::ShapeError>([&] { sl::scatter(tensor, {}); }, {"rank 0", "needs 8"});
    check_throws<sl::MismatchError>([&] { sl::gather(tensor, array, world.rank()); }, {"root 1"});
    check_throws<sl::UsageError>([&] { sl::gather(tensor, {}, 2); }, {"root is 2"});
    check_throws<sl::ShapeError>([&] { sl::reshard_into(tensor, other); }, {"[4, 2]", "[2, 4]"});
    sl::Box const box{{world.rank(), 0}, {4, 2}};
    check_throws<sl::ShapeError>([&] { sl::fetch(tensor, box, array); },
                                 {"rank 1", "does not lie"});
    check_throws<sl::UsageError>([&] { sl::read_remote(tensor, box, array); }, {"`shared`"});
    sl::fetch(tensor, world.rank() == 0 ? std::optional{box} : std::nullopt, array);
    CHECK(array[7] == (world.rank() == 0 ? 7 : 0));
  });
}

template <class Device>
void check_pinned_shards(sl::Group<Device> const& world) {
  if constexpr (requires { typename Device::Host; }) {
    using Pinned = typename Device::Host;
    auto const pinned = sl::create<Index, Pinned>(world, sl::ChunkSpec{1}, {5, 7}, Position{});
    CHECK(pinned.metadata().memory == sl::Memory::pinned);
    CHECK(pinned.local_shards()[0].view[0] == 3 * world.rank());  // the host reads it
    auto on_device = sl::zeros<Index>(world, sl::ChunkSpec{}, {5, 7});
    sl::reshard_into(pinned, on_device);
    check_holds_positions(on_device);
    check_holds_positions(sl::reshard(pinned, sl::ChunkSpec{}));

    Index pageable = 0;
    std::vector<sl::LocalShard<Index>> const own{{{&pageable, {1}}, {{world.rank()}, {1}}}};
    check_throws<sl::UsageError>([&] { sl::from_local_shards<Index, Pinned>(world, {3}, own); },
                                 {"is not pinned"});
  }
}

TEST_CASE("pinned shards live on a group of GPUs" *
          doctest::skip(Place::memory != sl::Memory::device)) {
  on_ranks(3, check_pinned_shards<Place>);
}

}  // namespace
}  // namespace test
