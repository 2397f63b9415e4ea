#include <shardlib/parallel/activation_key.hpp>
#include <shardlib/parallel/redistribute.hpp>

#include <array>
#include <vector>

#include "support/harness.hpp"

namespace test {
namespace {

using sl::ActivationLayout;
using sl::layout::partial;
using sl::layout::replicated;
using sl::layout::split;

constexpr std::array every_layout{replicated, partial, split(0), split(1), split(2)};

/// The places in a whole of three dimensions that a rank holds. It uses no `Box` or `even_share`.
std::vector<Index> places_held(Group const& group, sl::Shape const& shape, ActivationLayout how) {
  std::vector<int> owners;
  for (int rank = 0; rank < group.size(); ++rank) {
    for (Index dealt = rank; dealt < shape[how.dim]; dealt += group.size()) owners.push_back(rank);
  }
  std::vector<Index> places;
  for (Index i = 0; i < shape.numel(); ++i) {
    std::array const at{i / shape[2] / shape[1], i / shape[2] % shape[1], i % shape[2]};
    if (how != split(how.dim) || owners[at[how.dim]] == group.rank()) places.push_back(i);
  }
  return places;
}

/// Small integers, whose sums are exact in every dtype.
int addend_at(Index place, int rank) { return static_cast<int>((place * 7 + rank * 3) % 23) - 9; }
int earlier_at(Index place) { return static_cast<int>(place % 5) + 1; }

int value_at(Group const& group, Index place, ActivationLayout how) {
  if (how != partial) return static_cast<int>(place % 251) + 1;
  int sum = 0;
  for (int rank = 0; rank < group.size(); ++rank) sum += addend_at(place, rank);
  return sum;
}

std::vector<int> input_of(Group const& group, sl::Redistribution const& move) {
  std::vector<int> values;
  for (Index const place : places_held(group, move.shape, move.from)) {
    values.push_back(move.from == partial ? addend_at(place, group.rank())
                                          : value_at(group, place, move.from));
  }
  return values;
}

std::vector<int> output_of(Group const& group, sl::Redistribution const& move) {
  std::vector<Index> const had = places_held(group, move.shape, move.from);
  std::vector<int> values;
  for (Index const place : places_held(group, move.shape, move.to)) {
    int value = value_at(group, place, move.from);
    bool const keeps =
        move.from == replicated ? group.rank() == 0 : std::ranges::binary_search(had, place);
    if (move.to == partial && !keeps) value = 0;
    if (move.to == partial && move.from == partial) value = addend_at(place, group.rank());
    values.push_back(value + (move.accumulate ? earlier_at(place) : 0));
  }
  return values;
}

template <class T>
std::vector<T> as_dtype(std::vector<int> const& values) {
  std::vector<T> converted;
  converted.reserve(values.size());
  for (int const value : values) converted.push_back(static_cast<T>(static_cast<float>(value)));
  return converted;
}

template <class In, class Out, class Algorithm = sl::DefaultAlgorithm<Place>>
void check_move(Group const& group, sl::Redistribution const& move) {
  INFO(sl::detail::MoveLabel(move, sl::dtype_of<In>, sl::dtype_of<Out>).text());
  std::vector<int> earlier;
  for (Index const place : places_held(group, move.shape, move.to))
    earlier.push_back(earlier_at(place));
  auto const in = upload(group, as_dtype<In>(input_of(group, move)));
  auto const out = upload(group, as_dtype<Out>(earlier));
  sl::Redistributor<Place, Algorithm> redistribute{group};
  redistribute(in, out, move, group.stream());
  CHECK(same_bits(download(group, out), as_dtype<Out>(output_of(group, move))));
  CHECK(same_bits(download(group, in), as_dtype<In>(input_of(group, move))));
  CHECK(redistribute.bytes() ==
        sl::scratch_bytes(move, group.size(), sl::dtype_of<In>, sl::dtype_of<Out>));
}

TEST_CASE("every layout becomes every other, with even, uneven and empty shares") {
  on_each_rank_count([](Group& world) {
    Index const ranks = world.size();
    for (sl::Shape const& shape : {sl::Shape{2 * ranks, ranks, 40 / ranks * ranks},
                                   sl::Shape{7, 2, 11}, sl::Shape{1, 13, 1}, sl::Shape{3, 0, 2}}) {
      for (auto const from : every_layout) {
        for (auto const to : every_layout) check_move<float, float>(world, {shape, from, to});
      }
    }
  });
}

TEST_CASE("sums change dtype and accumulate under both algorithms, and integers move") {
  on_each_rank_count([](Group& world) {
    for (auto const other : every_layout) {
      sl::Shape const shape{7, 3 * Index{world.size()}, 11};
      check_move<sl::bf16, float, sl::Native>(world, {shape, partial, other, true});
      check_move<float, sl::fp16, sl::Ordered>(world, {shape, partial, other, other.dim == 0});
      check_move<Index, Index>(world, {shape, split(2), other});
    }
  });
}

TEST_CASE("a move in place gives the same, and one scratch serves moves of all sizes") {
  on_each_rank_count([](Group& world) {
    sl::Redistributor redistribute{world};
    for (Index const rows : {Index{1}, Index{7}, 40 * Index{world.size()}}) {
      sl::Shape const shape{rows, 3, 5};
      auto const memory = world.allocate<float>(shape.numel());
      auto const part = [&](ActivationLayout how) {
        sl::Box const box = how.box(shape, world.rank(), world.size());
        return sl::TensorView{memory.data() + box.offsets[0] * 15, box.sizes};
      };
      for (auto const from : {replicated, partial, split(0)}) {
        for (auto const to : {replicated, partial, split(0)}) {
          upload(world, part(from).data(), as_dtype<float>(input_of(world, {shape, from, to})));
          redistribute(part(from), part(to), {shape, from, to}, world.stream());
          CHECK(download(world, part(to)) == as_dtype<float>(output_of(world, {shape, from, to})));
        }
      }
    }
  });
}

TEST_CASE("sums that round have one set of bits on all ranks, and a split has the same") {
  on_ranks(3, [](Group& world) {
    sl::Shape const shape{5, 101, 3};
    std::vector<float> addends(static_cast<std::size_t>(shape.numel()));
    for (Index i = 0; float& each : addends) each = sl::RandomKey{}.fork(world.rank()).normal(i++);
    auto const in = upload(world, addends);
    auto const whole = upload(world, addends);
    std::vector<Index> const places = places_held(world, shape, split(1));
    sl::Buffer<float, Place> const share{std::ssize(places), world.stream()};
    sl::Redistributor<Place, sl::Ordered> redistribute{world};
    redistribute(in, whole, {shape, partial, replicated}, world.stream());
    redistribute(in, share, {shape, partial, split(1)}, world.stream());
    std::vector<float> const sums = download(world, whole);
    for (auto const& theirs : world.host().all_gather_lists("sums", sums))
      CHECK(same_bits(theirs, sums));
    for (std::size_t i = 0; float const sum : download(world, share))
      CHECK(sum == sums[places[i++]]);
  });
}

TEST_CASE("the moves of a transformer's block need no scratch") {
  sl::Shape const shape{512, 576};
  auto const bytes = [&](ActivationLayout from, ActivationLayout to, int ranks) {
    return sl::scratch_bytes({shape, from, to}, ranks, sl::DType::bfloat16, sl::DType::bfloat16);
  };
  CHECK(bytes(partial, replicated, 3) == 0);
  CHECK(bytes(partial, split(0), 4) == 0);
  CHECK(bytes(split(0), replicated, 4) == 0);
  CHECK(bytes(split(0), replicated, 3) == 513 * 576 * 2);
}

TEST_CASE("a move with wrong arrays is refused, and the group goes on") {
  once_on_ranks(2, [](Group& world) {
    sl::Redistributor redistribute{world};
    auto const memory = upload(world, std::vector<float>(64, 1));
    auto const run = [&](Index in, Index first, Index out, sl::Redistribution const& move) {
      return [&, in, first, out, move] {
        redistribute(sl::TensorView{memory.data(), {in}},
                     sl::TensorView{memory.data() + first, {out}}, move, world.stream());
      };
    };
    sl::Shape const shape{4, 6};
    check_throws<sl::ShapeError>(run(24, 32, 24, {shape, split(0), replicated}),
                                 {"input", "24 elements", "needs 12", "[4, 6]"});
    check_throws<sl::ShapeError>(run(24, 32, 24, {shape, partial, split(1)}), {"output"});
    check_throws<sl::ShapeError>(run(24, 32, 12, {shape, partial, split(2)}), {"dimension 2"});
    check_throws<sl::ShapeError>(run(24, 32, 12, {shape, partial, split(-1)}), {"dimension -1"});
    check_throws<sl::UsageError>(run(24, 1, 24, {shape, partial, replicated}), {"overlap"});
    check_throws<sl::UsageError>(run(24, 0, 12, {shape, replicated, split(1)}), {"overlap"});
    check_throws<sl::UsageError>(run(24, 0, 24, {shape, partial, replicated, true}), {"overlap"});
    check_throws<sl::UsageError>(run(12, 32, 24, {shape, split(0), replicated, true}),
                                 {"accumulate"});
    CHECK(download(world, memory) == std::vector<float>(64, 1));
    check_move<float, float>(world, {{4, 6, 1}, partial, replicated});
  });
}

TEST_CASE("ranks that differ in a shape or a layout get an error, although their counts agree") {
  using Pair = std::array<sl::Redistribution, 2>;
  for (Pair const& moves :
       {Pair{{{{4, 6}, partial, replicated}, {{6, 4}, partial, replicated}}},
        Pair{{{{4, 6}, split(0), replicated}, {{6, 4}, split(0), replicated}}},
        Pair{{{{4, 4}, split(0), split(1)}, {{4, 4}, split(1), split(0)}}},
        Pair{{{{4, 4}, replicated, split(0)}, {{4, 4}, replicated, split(1)}}}}) {
    auto const differ = [&](Group& world) {
      sl::Redistribution const& move = moves.at(world.rank());
      auto const array = [&](ActivationLayout how) {
        return upload(world, std::vector<float>(how.box(move.shape, 0, 2).numel()));
      };
      sl::Redistributor{world}(array(move.from), array(move.to), move, world.stream());
      world.host().agree("a later call", "");
    };
    CHECK_THROWS_AS(once_on_ranks(2, differ), sl::MismatchError);
  }
}

struct DrawUniform {
  sl::ActivationKey key;
  float* values;

  SHARDLIB_HOST_DEVICE void operator()(Index i) const { values[i] = key.uniform(i); }
};

TEST_CASE("a mask is one rank's under every layout, and differs between micro-batches") {
  for (int const ranks : rank_counts()) {
    once_on_ranks(ranks, [](Group& world) {
      sl::Shape const shape{7, 2, 11};
      sl::RandomKey const step = sl::RandomKey{5, "dropout"}.fork(3);
      for (auto const how : every_layout) {
        std::vector<Index> const places = places_held(world, shape, how);
        sl::Buffer<float, Place> const values{std::ssize(places), world.stream()};
        sl::for_each(world.stream(), values.size(),
                     DrawUniform{{world, step.fork(0), shape, how}, values.data()});
        sl::ActivationKey const of_another_data_rank{world, step.fork(1), shape, how};
        for (Index i = 0; float const value : download(world, values)) {
          CHECK(value == step.fork(0).uniform(places[i]));
          CHECK(value != of_another_data_rank.uniform(i++));
        }
      }
    });
  }
  CHECK(sl::ActivationKey{{}, {2, 9, 4}, 1, {3, 5}}.global_index(9) == 36 + 12 + 1);
  CHECK_THROWS_AS((sl::ActivationKey{{}, {2, 9}, 1, {3, 10}}), sl::ShapeError);
}

}  // namespace
}  // namespace test
