#include <shardlib/parallel/activation_key.hpp>
#include <shardlib/parallel/cross_entropy.hpp>
#include <shardlib/parallel/lookup.hpp>
#include <shardlib/parallel/redistribute.hpp>
#include <shardlib/parallel/sampler.hpp>

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "support/harness.hpp"

namespace test::grains {
namespace {

using sl::layout::partial;
using sl::layout::replicated;
using sl::layout::split;
using Floats = std::vector<float>;

/// Every degree that the back end has, with every count of grains from there up to 8.
void on_each_degree(std::function<void(Group&, int)> const& body) {
  for (int ranks = 1; ranks <= rank_counts().back(); ++ranks) {
    (ranks == 3 ? on_ranks : once_on_ranks)(ranks, [&](Group& world) {
      for (int grains = world.size(); grains <= 8; ++grains) {
        CAPTURE(grains);
        body(world, grains);
      }
    });
  }
}

/// Their sums round, so the order shows. Every fifth is a zero, whose sign must last.
Floats noise(Index count, Index seed) {
  Floats values(count);
  for (Index i = 0; i < count; ++i)
    values[i] = i % 5 == 3 ? -0.0F : sl::RandomKey{}.fork(seed).normal(i);
  return values;
}

/// The manual's tree, over the noise of some grains.
Floats tree_sum(Index count, int first, int grains) {
  if (grains == 1) return noise(count, first);
  int const half = (grains + 1) / 2;
  Floats sum = tree_sum(count, first, half);
  for (Index i = 0; float const term : tree_sum(count, first + half, grains - half))
    sum[i++] += term;
  return sum;
}

/// Who gets each of `count` things that are dealt out in runs. It uses no `even_share`.
std::vector<int> dealt(Index count, int takers) {
  std::vector<int> owners(count);
  for (Index i = 0; i < count; ++i) owners[i] = static_cast<int>(i % takers);
  std::ranges::sort(owners);
  return owners;
}

/// The elements of a matrix whose place along `dim` is in a grain that `is_wanted`.
Floats part_of(Floats const& whole, sl::Shape const& shape, int dim, int grains,
               std::function<bool(int)> const& is_wanted) {
  std::vector<int> const grain_of = dealt(shape[dim], grains);
  Floats part;
  for (Index i = 0; i < std::ssize(whole); ++i) {
    if (is_wanted(grain_of[dim == 0 ? i / shape[1] : i % shape[1]])) part.push_back(whole[i]);
  }
  return part;
}

Floats held_of(Group const& group, Floats const& whole, sl::Shape const& shape,
               sl::ActivationLayout how, int grains) {
  std::vector<int> const rank_of = dealt(grains, group.size());
  return part_of(whole, shape, how.dim, grains,
                 [&](int grain) { return how == replicated || rank_of[grain] == group.rank(); });
}

/// An array for each of some grains, as the library takes them.
struct Arrays {
  Arrays(Group const& group, sl::HeldGrains const& held, std::function<Floats(int)> const& make) {
    for (int k = 0; k < held.size(); ++k) buffers.push_back(upload(group, make(held.first() + k)));
  }

  sl::Buffer<float, Place> const& operator()(int k) const { return buffers[k]; }

  std::vector<sl::Buffer<float, Place>> buffers;
};

void check_sum(Group const& group, int grains, sl::Redistribution const& move) {
  Index const count = move.shape.numel();
  Floats expected = tree_sum(count, 0, grains);
  Floats const earlier = noise(count, 99);
  for (Index i = 0; move.accumulate && i < count; ++i) expected[i] += earlier[i];

  sl::Redistributor<Place> redistribute{group, grains};
  Arrays const addends{group, redistribute.grains(), [&](int g) { return noise(count, g); }};
  auto const out = upload(group, held_of(group, earlier, move.shape, move.to, grains));
  redistribute(addends, out, move, group.stream());
  CHECK(same_bits(download(group, out), held_of(group, expected, move.shape, move.to, grains)));
  CHECK(same_bits(download(group, addends(0)), noise(count, redistribute.grains().first())));
  CHECK(redistribute.bytes() ==
        sl::scratch_bytes(move, group.size(), sl::DType::float32, sl::DType::float32, grains));
}

TEST_CASE("a sum of grains follows one tree, at every degree and to every layout") {
  on_each_degree([](Group& world, int grains) {
    for (sl::Shape const& shape : {sl::Shape{2 * Index{grains}, 24}, {11, 5}, {2, 1}, {0, 3}}) {
      for (auto const to : {replicated, split(0), split(1)})
        check_sum(world, grains, {shape, partial, to, shape[0] == 11});
    }
  });
  once_on_ranks(3, [](Group& world) { check_sum(world, 64, {{70, 3}, partial, split(0)}); });
}

TEST_CASE("a sum of grains is the same in place, when it is local, and rounded to bf16") {
  on_each_degree([](Group& world, int grains) {
    sl::Shape const shape{11, 7};
    Floats const expected = tree_sum(77, 0, grains);
    auto const make = [](int grain) { return noise(77, grain); };
    sl::Redistributor<Place> redistribute{world, grains};
    sl::HeldGrains const held = redistribute.grains();

    Arrays const all{world, {grains, 0, 1}, make};
    Arrays const own{world, held, make};
    sl::Buffer<sl::bf16, Place> const narrow{77, world.stream()};
    redistribute(own, narrow, {shape, partial, replicated}, world.stream());
    CHECK(same_bits(download(world, narrow),
                    std::vector<sl::bf16>(expected.begin(), expected.end())));
    redistribute.sum_locally(all, all(0), world.stream());
    CHECK(same_bits(download(world, all(0)), expected));

    auto const& last = own(held.size() - 1);
    sl::TensorView const rows{last.data() + held.share(11).begin * 7, {held.share(11).size(), 7}};
    redistribute(own, rows, {shape, partial, split(0)}, world.stream());
    redistribute(rows, last, {shape, split(0), replicated}, world.stream());
    CHECK(same_bits(download(world, last), expected));
  });
}

TEST_CASE("splits are made of whole grains, and so are their masks") {
  on_each_degree([](Group& world, int grains) {
    sl::Shape const shape{10, 6};  // at 4 grains on 2 ranks the rows are 6 and 4, not 5 and 5
    Floats whole(60);
    for (Index i = 0; i < 60; ++i) whole[i] = sl::RandomKey{}.uniform(i);
    sl::Redistributor<Place> redistribute{world, grains};
    for (auto const from : {replicated, split(0), split(1)}) {
      Floats const input = held_of(world, whole, shape, from, grains);
      sl::ActivationKey const key{world, {}, shape, from, grains};
      for (Index i = 0; float const value : input) CHECK(key.uniform(i++) == value);
      for (auto const to : {replicated, split(0), split(1)}) {
        Floats const expected = held_of(world, whole, shape, to, grains);
        auto const out = upload(world, Floats(expected.size()));
        redistribute(upload(world, input), out, {shape, from, to}, world.stream());
        CHECK(download(world, out) == expected);
      }
    }
  });
}

/// Every call on a vocabulary. Its table and its logits have `rows` ids, padding included.
struct VocabularyResults {
  static constexpr Index tokens = 6;
  static constexpr Index width = 3;

  VocabularyResults(Group const& group, int grains, Index size, Index rows) {
    Stream const stream = group.stream();
    sl::HeldGrains const held{grains, group.rank(), group.size()};
    sl::SplitVocabulary const vocabulary{size, tokens, held.share(rows), grains};
    auto const by_grain = [&](sl::Shape const& shape, int dim) {
      Floats const whole = noise(shape.numel(), dim);
      return Arrays{group, held, [&](int grain) {
                      return part_of(whole, shape, dim, grains, [&](int g) { return g == grain; });
                    }};
    };
    Arrays const tables = by_grain({rows, width}, 0);
    Arrays const logits = by_grain({tokens, rows}, 1);
    Arrays const addends{group, held, [](int /*grain*/) { return Floats(tokens * width, 7); }};
    std::vector<Index> const wanted = ids_of(size);
    auto const ids = upload(group, wanted);

    sl::SplitLookup lookup{group, vocabulary, {.width = width}};
    lookup.forward(tables, ids, addends, stream);
    sl::Redistributor<Place>{group, grains}(addends, addends(0),
                                            {{tokens, width}, partial, replicated}, stream);
    looked_up = download(group, addends(0));
    lookup.backward(ids, upload(group, noise(tokens * width, 2)), tables, {}, stream);

    sl::SplitSampler sampler{group, vocabulary};
    auto const choices = upload(group, wanted);
    sampler.draw(logits, choices, {.temperature = 0.7F}, stream);
    drawn = download(group, choices);

    sl::SplitCrossEntropy loss{group, vocabulary};
    auto const totals = upload(group, Floats(2));
    loss.forward(logits, ids, {.mean = totals.data(), .sum = totals.data() + 1}, stream);
    loss.backward(logits, logits, {}, stream);
    mean_and_sum = download(group, totals);
    for (int k = 0; k < held.size(); ++k) {
      table_gradients.push_back(download(group, tables(k)));
      logit_gradients.push_back(download(group, logits(k)));
    }

    sl::SplitVocabulary const planned{.size = rows, .max_tokens = tokens, .grains = grains};
    CHECK(lookup.bytes() == sl::lookup_bytes(planned, group.size()));
    CHECK(sampler.bytes() == sl::sampler_bytes(planned, group.size()));
    CHECK(loss.bytes() == sl::cross_entropy_bytes(planned, group.size()));
  }

  static std::vector<Index> ids_of(Index size) { return {1, size - 1, size / 2, 1, 0, size / 3}; }

  Floats looked_up;
  std::vector<Index> drawn;
  Floats mean_and_sum;
  std::vector<Floats> table_gradients;
  std::vector<Floats> logit_gradients;
};

/// Compares one rank's results with the textbook's loops, for the gradient of the losses' sum.
void check_plainly(VocabularyResults const& found, int grains, Index size, Index rows) {
  Floats const table = noise(rows * 3, 0);
  Floats const logits = noise(6 * rows, 1);
  Floats const upstream = noise(18, 2);
  Floats table_gradient(table.size());
  Floats gradient(logits.size());
  double sum = 0;
  for (Index token = 0; Index const target : VocabularyResults::ids_of(size)) {
    for (Index i = 0; i < 3; ++i) {
      CHECK(found.looked_up[token * 3 + i] == table[target * 3 + i]);
      table_gradient[target * 3 + i] += upstream[token * 3 + i];
    }
    auto const odds = [&](Index id) { return std::exp(double{logits[token * rows + id]}); };
    double total = 0;
    for (Index id = 0; id < size; ++id) total += odds(id);
    for (Index id = 0; id < size; ++id)
      gradient[token * rows + id] = static_cast<float>(odds(id) / total - (id == target));
    sum += std::log(total / odds(target));
    ++token;
  }
  CHECK(found.mean_and_sum[0] == doctest::Approx(sum / 6).epsilon(1e-6));
  CHECK(found.mean_and_sum[1] == doctest::Approx(sum).epsilon(1e-6));
  for (int grain = 0; grain < grains; ++grain) {
    auto const is_this = [&](int g) { return g == grain; };
    CHECK(found.table_gradients[grain] == part_of(table_gradient, {rows, 3}, 0, grains, is_this));
    CHECK(std::ranges::equal(found.logit_gradients[grain],
                             part_of(gradient, {6, rows}, 1, grains, is_this),
                             [](float a, float b) { return std::abs(a - b) < 1e-6; }));
  }
}

TEST_CASE("lookups, losses, gradients and draws in grains have one rank's bits at every degree") {
  on_each_degree([](Group& world, int grains) {
    Group const alone = world.split(world.rank()).value_or(world);
    // Some grains are empty, some are all padding, and some have several tiles.
    for (auto const [size, rows] : {std::array<Index, 2>{3, 5}, {211, 256}, {1103, 1103}}) {
      if (size > 1000 && grains > 3) continue;
      CAPTURE(size);
      VocabularyResults const found{world, grains, size, rows};
      if (world.size() == 1) check_plainly(found, grains, size, rows);
      VocabularyResults const expected{alone, grains, size, rows};
      CHECK(same_bits(found.looked_up, expected.looked_up));
      CHECK(same_bits(found.mean_and_sum, expected.mean_and_sum));
      CHECK(found.drawn == expected.drawn);
      sl::HeldGrains const held{grains, world.rank(), world.size()};
      for (int k = 0; k < held.size(); ++k) {
        CHECK(same_bits(found.table_gradients[k], expected.table_gradients[held.first() + k]));
        CHECK(same_bits(found.logit_gradients[k], expected.logit_gradients[held.first() + k]));
      }
    }
  });
}

TEST_CASE("grains that cannot work, and arrays that do not suit them, are refused") {
  once_on_ranks(2, [](Group& world) {
    Stream const stream = world.stream();
    for (int const grains : {-1, 1, 65})
      check_throws<sl::UsageError>([&] { return sl::Redistributor{world, grains}; }, {"2 ranks"});
    auto const make = [&](sl::SplitVocabulary const& vocabulary) {
      return [=] { return sl::SplitCrossEntropy{world, vocabulary}; };
    };
    check_throws<sl::MismatchError>(make({8, 1, {}, 2 + world.rank()}), {"grains 2", "grains 3"});
    check_throws<sl::ShapeError>(make({10, 1, sl::even_share(10, world.rank(), 2), 4}),
                                 {"4 whole grains"});

    sl::Redistributor redistribute{world, 4};
    auto const memory = upload(world, Floats(16, 1));
    auto const at = [&](Index first, Index count) {
      return sl::TensorView{memory.data() + first, {count}};
    };
    auto const every = [&](Index step, Index count) {
      return [=](int k) { return at(k * step, count); };
    };
    sl::Redistribution const sum{{4}, partial, replicated};
    check_throws<sl::UsageError>([&] { redistribute(at(0, 4), at(8, 4), sum, stream); },
                                 {"one array", "2 grains"});
    check_throws<sl::ShapeError>([&] { redistribute(every(4, 3), at(8, 4), sum, stream); },
                                 {"needs 4"});
    check_throws<sl::UsageError>([&] { redistribute(every(4, 4), at(5, 4), sum, stream); },
                                 {"overlap"});
    check_throws<sl::UsageError>(
        [&] { redistribute(at(0, 4), at(8, 4), {{4}, replicated, partial}, stream); }, {"addend"});
    check_throws<sl::ShapeError>([&] { redistribute.sum_locally(every(2, 2), at(8, 4), stream); },
                                 {"needs 4"});

    auto loss = make({8, 1, {}, 4})();
    loss.forward(every(2, 2), upload(world, std::vector{1}), {}, stream);
    check_throws<sl::UsageError>([&] { loss.backward(every(4, 2), every(4, 2), {}, stream); },
                                 {"its last forward"});
    check_throws<sl::UsageError>([&] { loss.backward(every(2, 2), every(0, 2), {}, stream); },
                                 {"overlaps"});
    CHECK(download(world, memory) == Floats(16, 1));
  });
}

}  // namespace
}  // namespace test::grains
