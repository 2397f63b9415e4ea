#include <shardlib/tensor/reshard.hpp>
#include <shardlib/tensor/transfer.hpp>

#include <array>
#include <bit>
#include <cmath>
#include <deque>
#include <numeric>

#include "support/layouts.hpp"

namespace test {
namespace {

/// The bytes of a small whole number, which every dtype holds exactly.
std::array<std::byte, 8> encoded(Index number, sl::DType dtype) {
  std::array<std::byte, 8> bytes{};
  auto const put = [&](auto value) { std::memcpy(bytes.data(), &value, sizeof(value)); };
  auto const real = static_cast<float>(number);
  put(number);
  if (dtype == sl::DType::float32) put(real);
  if (dtype == sl::DType::bfloat16) put(sl::bf16{real});
  if (dtype == sl::DType::float16) put(sl::fp16{real});
  if (dtype == sl::DType::float64) put(static_cast<double>(number));
  return bytes;
}

/// A box in memory of its own, with its dimensions in a random order and gaps between them.
class ScatteredBox {
 public:
  ScatteredBox(Group const& world, RandomShapes& random, sl::Box const& box, sl::DType dtype,
               bool primary)
      : piece{box, nullptr, dtype, random.below(4) == 0 ? sl::Memory::host : Place::memory,
              primary} {
    std::vector<int> order(static_cast<std::size_t>(box.sizes.ndim()));
    std::iota(order.rbegin(), order.rend(), 0);
    bool const is_plain = random.below(2) == 0;
    for (std::size_t i = 0; !is_plain && i < order.size(); ++i)
      std::swap(order[i], order[random.below(std::ssize(order))]);
    Index elements = is_plain ? 1 : 1 + random.below(3) / 2;
    for (int const dim : order) {
      piece.strides[dim] = elements;
      elements *= std::max<Index>(box.sizes[dim], 1) + (is_plain ? 0 : random.below(2));
    }
    host_.resize(static_cast<std::size_t>(elements) * size_of(dtype));
    placed_ = upload(world, host_);
    piece.data = piece.memory == Place::memory ? placed_.data() : host_.data();
  }

  /// What its memory holds if each element is `value_at(position in the tensor)`, by a plain loop.
  template <class ValueAt>
  [[nodiscard]] std::vector<std::byte> image(sl::Shape const& shape, ValueAt value_at) const {
    std::vector<std::byte> bytes(host_.size(), std::byte{0x5a});
    for (Index i = 0; i < piece.box.numel(); ++i) {
      Index rest = i;
      Index address = 0;
      Index position = 0;
      Index stride = 1;
      for (int dim = shape.ndim() - 1; dim >= 0; stride *= shape[dim--]) {
        address += rest % piece.box.sizes[dim] * piece.strides[dim];
        position += (rest % piece.box.sizes[dim] + piece.box.offsets[dim]) * stride;
        rest /= piece.box.sizes[dim];
      }
      std::memcpy(bytes.data() + address * size_of(piece.dtype),
                  encoded(value_at(position), piece.dtype).data(), size_of(piece.dtype));
    }
    return bytes;
  }

  void write(Group const& world, std::vector<std::byte> const& bytes) {
    world.synchronize(world.stream());
    std::ranges::copy(bytes, host_.begin());
    upload(world, placed_.data(), bytes);
  }

  [[nodiscard]] std::vector<std::byte> read(Group const& world) const {
    std::vector<std::byte> const placed = download(world, placed_);
    return piece.memory == Place::memory ? placed : host_;
  }

  sl::Piece piece;

 private:
  std::vector<std::byte> host_;
  sl::Buffer<std::byte, Place> placed_;
};

/// One end of a random transfer, on a run of the ranks.
struct RandomEnd {
  struct Part {
    Index tensor;
    sl::Shape shape;
    ScatteredBox box;
  };

  RandomEnd(RandomShapes& random, int ranks)
      : first{static_cast<int>(random.below(ranks))},
        count{1 + static_cast<int>(random.below(ranks - first))} {
    if (random.below(3) == 0) std::tie(first, count) = std::pair{0, ranks};
  }

  void add(Group const& world, RandomShapes& own, Index number, sl::Shape const& shape,
           sl::DType dtype, AnySpec const& spec) {
    int const rank = world.rank() - first;
    if (rank < 0 || rank >= count) return;
    sl::HeldTensor tensor{"layer." + std::to_string(number), shape, dtype};
    for (sl::Box const& box : spec.boxes(shape, rank, count)) {
      parts.push_back({number, shape, {world, own, box, dtype, spec.is_primary(rank)}});
      tensor.pieces.push_back(parts.back().box.piece);
    }
    holdings.add(tensor);
  }

  int first;
  int count;
  std::deque<Part> parts;
  sl::Holdings holdings;
};

void check_random_transfer(Group const& world, RandomShapes& random, RandomShapes& own) {
  constexpr std::array floats{sl::DType::float32, sl::DType::bfloat16, sl::DType::float16,
                              sl::DType::float64};
  constexpr std::array integers{sl::DType::uint8, sl::DType::int16, sl::DType::int64};
  RandomEnd from{random, world.size()};
  RandomEnd to{random, world.size()};
  for (Index number = 0; number < 4;) {
    sl::Shape const shape = random.below(6) == 0 ? sl::Shape{37, 41} : random.shape();
    AnySpec const from_spec = random_spec(random, shape, from.count);
    AnySpec const to_spec = random_spec(random, shape, to.count);
    // Equal layers share their routes, unless their dtypes differ.
    for (Index twins = 1 + random.below(3); twins > 0; --twins, ++number) {
      bool const is_float = random.below(4) > 0;
      sl::DType const dtype = is_float ? floats[random.below(4)] : integers[random.below(3)];
      from.add(world, own, number, shape, dtype, from_spec);
      to.add(world, own, number, shape, is_float ? floats[random.below(4)] : dtype, to_spec);
    }
  }
  std::size_t const budget = random.below(2) == 0 ? 416 : 1U << 20;
  sl::Transfer transfer{world, from.holdings, to.holdings, {budget}};
  CHECK(transfer.cost().staging_bytes <= budget);
  for (Index run = 0; run < 2; ++run) {
    auto const image = [&](RandomEnd::Part const& part) {
      return part.box.image(part.shape, [&](Index i) { return (i + 7 * part.tensor + run) % 251; });
    };
    for (auto& part : from.parts) part.box.write(world, image(part));
    for (auto& part : to.parts)
      part.box.write(world, part.box.image(part.shape, [](Index /*i*/) { return 252; }));
    transfer.run(world.stream());
    for (auto const& part : to.parts) CHECK((part.box.read(world) == image(part)));
    for (auto const& part : from.parts) CHECK((part.box.read(world) == image(part)));
  }
  world.synchronize(world.stream());
}

TEST_CASE("a transfer joins any layouts, strides, dtypes and sets of ranks") {
  on_each_rank_count([](Group& world) {
    RandomShapes random{static_cast<unsigned>(world.size())};
    RandomShapes own{static_cast<unsigned>(100 + world.rank())};
    for (int round = 0; round < (Place::memory == sl::Memory::device ? 3 : 10); ++round) {
      CAPTURE(round);
      check_random_transfer(world, random, own);
    }
  });
}

sl::HeldTensor whole_tensor(std::string name, sl::Shape const& shape, void* data,
                            sl::DType dtype = sl::DType::float32) {
  return {std::move(name), shape, dtype, {{sl::Box::whole(shape), data, dtype, Place::memory}}};
}

template <class To, class From>
void check_rounds_as_scalars(Group const& world, std::vector<From> const& values) {
  std::vector<To> expected;
  expected.reserve(values.size());
  for (From const value : values) expected.push_back(To{static_cast<float>(value)});
  auto const from = upload(world, values);
  auto const to = upload(world, std::vector<To>(values.size()));
  sl::Shape const shape{std::ssize(values)};
  sl::Transfer{world, whole_tensor("x", shape, from.data(), sl::dtype_of<From>),
               whole_tensor("x", shape, to.data(), sl::dtype_of<To>)}
      .run(world.stream());
  CHECK(same_bits(download(world, to), expected));
}

// Otherwise an export's bytes would depend on where its shards end.
TEST_CASE("a transfer rounds every value as one conversion does, in vectors or alone") {
  once_on_ranks(1, [](Group& world) {
    std::vector<float> floats;
    std::vector<sl::fp16> halves;
    for (std::uint32_t high = 0; high < 1U << 16; high += 3) {
      floats.push_back(std::bit_cast<float>(high << 16 | (high % 2 == 0 ? 0x8000U : 0x1001U)));
      halves.push_back(std::bit_cast<sl::fp16>(static_cast<std::uint16_t>(high)));
    }
    if (Place::memory == sl::Memory::device) {  // a GPU gives every NaN the same bits
      std::erase_if(floats, [](float value) { return std::isnan(value); });
      std::erase_if(halves, [](float value) { return std::isnan(value); });
    }
    check_rounds_as_scalars<sl::bf16>(world, floats);
    check_rounds_as_scalars<sl::fp16>(world, floats);
    check_rounds_as_scalars<float>(world, halves);
    check_rounds_as_scalars<sl::bf16>(world, halves);
  });
}

TEST_CASE("a transfer reads a local replica, and spreads its other reads over the replicas") {
  once_on_ranks(4, [](Group& world) {
    auto const from = upload(world, std::vector<float>(600, 3));
    auto const to = upload(world, std::vector<sl::bf16>(600));
    sl::HeldTensor source = whole_tensor("x", {600}, from.data());
    source.pieces[0].primary = world.rank() == 0;
    sl::Transfer transfer{world, world.rank() < 2 ? source : sl::Holdings{},
                          whole_tensor("x", {600}, to.data(), sl::DType::bfloat16)};
    CHECK(transfer.cost().sent_bytes == (world.rank() < 2 ? 1200 : 0));
    CHECK(transfer.cost().local_bytes == transfer.cost().sent_bytes);
    CHECK(transfer.cost().received_bytes == (world.rank() < 2 ? 0 : 1200));
    transfer.run(world.stream());
    CHECK(same_bits(download(world, to), std::vector(600, sl::bf16{3})));
  });
}

TEST_CASE("a run is done when it returns, whatever its stream") {
  on_ranks(2, [](Group& world) {
    auto const from = sl::create<float>(world, sl::ChunkSpec{}, {40, 30}, Position{});
    auto to = sl::zeros<double>(world, sl::ChunkSpec{1}, {40, 30});
    auto halves = sl::zeros<sl::fp16>(world, sl::ChunkSpec{1}, {40, 30});
    sl::Transfer transfer{world, from, halves, {1024}};
    typename Place::Stream const other;
    transfer.run(other);
    sl::Transfer{world, halves, to}.run(world.stream());
    check_holds_positions(to);
  });
}

TEST_CASE("a run that cannot be right is refused on every rank, and writes nothing") {
  once_on_ranks(2, [](Group& world) {
    auto from = sl::create<float>(world, sl::ChunkSpec{}, {4, 6}, Position{});
    auto to = sl::zeros<float>(world, sl::ChunkSpec{1}, {4, 6});
    sl::Transfer first{world, from, to};
    sl::Transfer second{world, from, to};
    check_throws<sl::MismatchError>(
        [&] { (world.rank() == 0 ? first : second).run(world.stream()); },
        {"rank 1 runs transfer", "same order"});
    sl::reshard_in_place(from, sl::ChunkSpec{1});
    check_throws<sl::UsageError>([&] { first.run(world.stream()); }, {"Make the transfer again"});
    for_each_value(to, [](Index /*position*/, float value) { CHECK(value == 0); });
    sl::Transfer{world, from, to}.run(world.stream());
    check_holds_positions(to);
  });
}

TEST_CASE("a source may repeat its values, and lie between the rows of the destination") {
  once_on_ranks(1, [](Group& world) {
    auto const wide = upload(world, std::vector<float>{1, 2, 0, 0, 3, 4, 0, 0});
    auto const seen_as = [&](sl::Shape const& strides, Index first) {
      sl::HeldTensor tensor = whole_tensor("x", {2, 2}, wide.data() + first);
      tensor.pieces[0].strides = strides;
      return tensor;
    };
    sl::Transfer{world, seen_as({4, 1}, 0), seen_as({4, 1}, 2)}.run(world.stream());
    CHECK(download(world, wide) == std::vector<float>{1, 2, 1, 2, 3, 4, 3, 4});
    auto const on_host = [&](sl::Shape const& strides) {
      std::vector<double> values(4);
      sl::HeldTensor to = whole_tensor("x", {2, 2}, values.data(), sl::DType::float64);
      to.pieces[0].memory = sl::Memory::host;
      sl::Transfer{world, seen_as(strides, 3), to}.run(world.stream());
      return values;
    };
    CHECK(on_host({0, 0}) == std::vector<double>{2, 2, 2, 2});
    CHECK(on_host({0, 1}) == std::vector<double>{2, 3, 2, 3});
    CHECK(on_host({2, 0}) == std::vector<double>{2, 2, 4, 4});
    CHECK(on_host({1, 1}) == std::vector<double>{2, 3, 3, 4});
  });
}

TEST_CASE("a transfer that cannot be right is refused on every rank, and the group lives on") {
  once_on_ranks(2, [](Group& world) {
    auto const memory = upload(world, std::vector<float>(64));
    float* const free = memory.data() + 32;
    auto const on = [&](int rank, sl::Holdings const& end) {
      return world.rank() == rank ? end : sl::Holdings{};
    };
    sl::HeldTensor const x = whole_tensor("x", {2, 3}, memory.data());
    auto const making = [&](sl::Holdings const& from, sl::Holdings const& to) {
      return [&world, from, to] { sl::Transfer<Place> const transfer{world, from, to}; };
    };
    auto const into = [&](sl::HeldTensor const& to) { return making(on(0, x), on(1, to)); };
    check_throws<sl::UsageError>(into(whole_tensor("y", {2, 3}, free)), {"rank 1", "'y'", "'x'"});
    check_throws<sl::ShapeError>(into(whole_tensor("x", {3, 2}, free)), {"[2, 3]", "[3, 2]"});
    check_throws<sl::UsageError>(into(whole_tensor("x", {2, 3}, free, sl::DType::int32)),
                                 {"float32 into int32"});
    check_throws<sl::UsageError>(making(on(0, x), {}), {"no rank gives"});
    check_throws<sl::UsageError>(making(on(0, {x, x}), on(1, x)), {"rank 0", "are called 'x'"});
    check_throws<sl::MismatchError>(making(whole_tensor("x", {2 + world.rank(), 3}, free), x),
                                    {"[3, 3] on rank 1"});
    check_throws<sl::UsageError>(making(on(0, x), whole_tensor("x", {2, 3}, memory.data() + 5)),
                                 {"rank 0", "over memory that it reads"});

    sl::HeldTensor const to = whole_tensor("x", {2, 3}, free);
    check_throws<sl::ShapeError>(making(x, to), {"each element", "primary on one rank"});
    sl::HeldTensor edited = x;
    edited.pieces[0].box.sizes[0] = 1;
    check_throws<sl::ShapeError>(making(on(0, edited), on(1, to)), {"rank 1", "each element"});
    edited = to;
    edited.pieces[0].strides[0] = 0;
    check_throws<sl::ShapeError>(into(edited), {"strides [0, 1]"});
    edited.pieces[0].strides[0] = 2;
    check_throws<sl::ShapeError>(into(edited), {"strides [2, 1]"});
    edited = to;
    edited.aliases = {"y"};
    check_throws<sl::UsageError>(
        making(on(0, {x, whole_tensor("y", {2, 3}, memory.data() + 8)}), on(1, edited)), {"Tie"});

    sl::Transfer{world, on(0, x), x}.run(world.stream());  // a piece may stay where it is
    world.synchronize(world.stream());
  });
}

}  // namespace
}  // namespace test
