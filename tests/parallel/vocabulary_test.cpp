#include <shardlib/parallel/cross_entropy.hpp>
#include <shardlib/parallel/lookup.hpp>
#include <shardlib/parallel/sampler.hpp>

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "support/harness.hpp"

namespace test {
namespace {

using Doubles = std::vector<double>;

constexpr bool host_sees_ids = Place::memory != sl::Memory::device;
constexpr double unbounded = std::numeric_limits<double>::infinity();
constexpr double no_number = std::numeric_limits<double>::quiet_NaN();

/// Sixteenths from -4 to 4, which every dtype holds.
Doubles sixteenths(Index count, Index seed) {
  Doubles values(count);
  for (Index i = 0; i < count; ++i)
    values[i] = static_cast<double>(sl::detail::mix(seed << 32, i) % 129) / 16 - 4;
  return values;
}

template <class T>
sl::Buffer<T, Place> upload_as(Group const& group, Doubles const& values) {
  std::vector<T> narrow;
  narrow.reserve(values.size());
  for (double const value : values) narrow.push_back(static_cast<T>(static_cast<float>(value)));
  return upload(group, narrow);
}

template <class T>
Doubles doubles_in(Group const& group, sl::Buffer<T, Place> const& array) {
  Doubles values;
  for (T const value : download(group, array)) values.push_back(static_cast<float>(value));
  return values;
}

void check_all_near(Doubles const& found, Doubles const& expected, double relative,
                    double absolute) {
  CHECK(found.size() == expected.size());
  for (std::size_t i = 0; i < found.size(); ++i) {
    if (std::abs(found[i] - expected[i]) <= absolute + relative * std::abs(expected[i])) continue;
    FAIL_CHECK("element " << i << " is " << found[i] << ", and not " << expected[i]);
    return;
  }
}

/// A rank's columns of a matrix, with `padding` in those that the matrix lacks.
Doubles columns_of(Doubles const& whole, Index size, sl::Range share, Index pitch, double padding) {
  Doubles part(whole.size() / size * pitch, padding);
  for (Index i = 0; i < std::ssize(whole); ++i) {
    if (i % size >= share.begin && i % size < share.end)
      part[i / size * pitch + i % size - share.begin] = whole[i];
  }
  return part;
}

template <class Table, class Rows, class Id>
void check_lookup(Group const& group, Index size, Index width, bool accumulates) {
  sl::SplitVocabulary const vocabulary{size, 50};
  sl::Range const share = sl::even_share(size, group.rank(), group.size());
  Index const padding_id = size - 2;
  Doubles const table = sixteenths(share.size() * width, group.rank());
  Doubles const gradient = sixteenths(41 * width, 9);
  Doubles output(gradient.size());
  Doubles table_gradient = accumulates ? table : Doubles(table.size());
  std::vector<Id> ids;
  for (Index token = 0; token < 41; ++token) {
    Index const id = token % 3 == 0 ? size - 1 - token % 2 : token * token * 5 % size;
    ids.push_back(static_cast<Id>(id));
    for (Index i = 0; id >= share.begin && id < share.end && i < width; ++i) {
      Index const at = (id - share.begin) * width + i;
      output[token * width + i] = table[at];
      if (id != padding_id) table_gradient[at] += gradient[token * width + i];
    }
  }

  sl::SplitLookup lookup{group, vocabulary, {width, padding_id}};
  auto const tokens = upload(group, ids);
  auto const rows = upload_as<Table>(group, table);
  auto const found = upload_as<Rows>(group, gradient);
  lookup.forward(rows, tokens, found, group.stream());
  lookup.backward(tokens, upload_as<Rows>(group, gradient), rows, {accumulates}, group.stream());
  CHECK(doubles_in(group, found) == output);
  CHECK(doubles_in(group, rows) == doubles_in(group, upload_as<Table>(group, table_gradient)));
  CHECK(lookup.bytes() == sl::lookup_bytes(vocabulary, group.size()));
}

TEST_CASE("a lookup gives this rank's rows and zeros, and its backward adds repeated ids") {
  auto const check = [](Group& world) {
    check_lookup<float, float, Index>(world, 211, 19, false);
    check_lookup<sl::bf16, float, int>(world, 2500, 24, true);
    check_lookup<float, sl::fp16, int>(world, 2, 4104, true);
  };
  for (int const ranks : rank_counts()) once_on_ranks(ranks, check);
}

struct LossCase {
  Index size;
  /// Ranks share out this many columns.
  Index padded = size;
  Index extra_pitch = 0;
  /// It is added to every logit, and must change nothing.
  double offset = 0;
  bool weighs_tokens = false;
};

/// The textbook's loop, on whole rows.
struct PlainLoss {
  static constexpr double scale = 512;

  explicit PlainLoss(LossCase const& given) : logits{sixteenths(7 * given.size, 1)} {
    Index const size = given.size;
    targets = {0, size - 1, -100, size / 2, size / 3, -100, size - 1};
    std::fill_n(logits.begin() + size, size - 1 - size / 8, -unbounded);  // whole shares are masked
    logits[3 * size] = 96;
    for (Index token = 0; token < 7; ++token) {
      double* const row = logits.data() + token * size;
      double sum = 0;
      for (Index id = 0; id < size; ++id) sum += std::exp(row[id]);
      bool const counts = targets[token] >= 0;
      losses.push_back(counts ? std::log(sum) - row[targets[token]] : 0);
      mean += losses.back() / 5;
      double const factor = !counts ? 0 : given.weighs_tokens ? weights[token] : 1.0 / 5;
      for (Index id = 0; id < size; ++id) {
        gradient.push_back(scale * factor * (std::exp(row[id]) / sum - (id == targets[token])));
        row[id] = counts ? row[id] + given.offset : no_number;
      }
    }
  }

  Doubles logits;
  std::vector<Index> targets;
  Doubles weights = sixteenths(7, 2);
  Doubles losses;
  double mean = 0;
  Doubles gradient;
};

/// With one dtype, the gradient is written in place.
template <class Logit, class Gradient>
void check_loss(Group const& group, LossCase const& given, double tolerance) {
  CAPTURE(given.size);
  PlainLoss const plain{given};
  sl::Range const share = sl::even_share(given.padded, group.rank(), group.size());
  Index const pitch = share.size() + given.extra_pitch;
  sl::SplitCrossEntropy loss{group, {given.size, 9, share}, {.pitch = pitch}};
  CHECK(loss.bytes() == sl::cross_entropy_bytes({given.padded, 9}, group.size()));

  Doubles const own = columns_of(plain.logits, given.size, share, pitch, no_number);
  auto const logits = upload_as<Logit>(group, own);
  auto const apart = upload_as<Gradient>(group, own);
  auto const& gradient = std::get<std::is_same_v<Logit, Gradient> ? 0 : 1>(std::tie(logits, apart));
  auto const mean = upload_as<float>(group, {-1});
  auto const losses = upload_as<float>(group, Doubles(7, -1));
  auto const scale = upload_as<float>(group, {PlainLoss::scale});
  auto const weights = upload_as<float>(group, given.weighs_tokens ? plain.weights : Doubles{});
  loss.forward(logits, upload(group, plain.targets), {mean.data(), losses}, group.stream());
  loss.backward(logits, gradient, {scale.data(), weights}, group.stream());

  Doubles const found = doubles_in(group, losses);
  check_all_near(found, plain.losses, 3e-7, 3e-7);
  check_all_near(doubles_in(group, mean), {plain.mean}, 3e-7, 0);
  check_all_near(doubles_in(group, gradient),
                 columns_of(plain.gradient, given.size, share, pitch, 0), tolerance, 1e-7);
  for (Doubles const& theirs : group.host().all_gather_lists("losses", found))
    CHECK(same_bits(theirs, found));
}

TEST_CASE("cross-entropy over split logits is that of whole rows") {
  auto const check = [](Group& world) {
    check_loss<float, float>(world, {.size = 211, .offset = 1e4}, 2e-6);
    check_loss<float, sl::bf16>(world, {.size = 211, .padded = 384, .weighs_tokens = true}, 4e-3);
    check_loss<sl::bf16, float>(world, {.size = 9600, .extra_pitch = 8}, 2e-6);
    check_loss<sl::fp16, sl::fp16>(world, {.size = 3, .extra_pitch = 1}, 1e-3);
  };
  on_each_rank_count(check);
  once_on_ranks(4, check);
}

TEST_CASE("with every token ignored, or none given, the loss and the gradient are zero") {
  once_on_ranks(2, [](Group& world) {
    sl::SplitCrossEntropy loss{world, {6, 2}, {.ignored = 4}};
    for (std::size_t const tokens : {2, 0}) {
      auto const logits = upload_as<float>(world, Doubles(3 * tokens, 1));
      auto const mean = upload_as<float>(world, {-1});
      loss.forward(logits, upload(world, std::vector(tokens, 4)), {mean.data()}, world.stream());
      loss.backward(logits, logits, {}, world.stream());
      CHECK(doubles_in(world, mean) == Doubles{0});
      CHECK(doubles_in(world, logits) == Doubles(3 * tokens));
    }
  });
}

std::vector<Index> drawn(Group const& group, Doubles const& logits, Index size, float temperature) {
  Index const rows = std::ssize(logits) / size;
  sl::Range const share = sl::even_share(size + 2, group.rank(), group.size());
  Index const pitch = share.size() + 1;
  sl::SplitSampler sampler{group, {size, rows, share}};
  CHECK(sampler.bytes() == sl::sampler_bytes({size + 2, rows}, group.size()));
  sl::Buffer<Index, Place> const ids{rows, group.stream()};
  sampler.draw(upload_as<float>(group, columns_of(logits, size, share, pitch, 99)), ids,
               {temperature, {7, "draw"}, pitch}, group.stream());
  return download(group, ids);
}

TEST_CASE("draws follow the softmax, and are one rank's at every degree") {
  for (int const ranks : rank_counts()) {
    once_on_ranks(ranks, [](Group& world) {
      Group const alone = world.split(world.rank()).value_or(world);
      Doubles const wide = sixteenths(3300, 4);
      for (auto row = wide.begin(); Index const id : drawn(world, wide, 1100, 0)) {
        CHECK(id == std::max_element(row, row + 1100) - row);
        row += 1100;
      }
      CHECK(drawn(world, wide, 1100, 0.8F) == drawn(alone, wide, 1100, 0.8F));

      Doubles rows;
      for (int row = 0; row < 2000; ++row)
        rows.insert(rows.end(), {0, -unbounded, 2 * std::log(3), 2 * std::log(6)});
      Doubles shares(4);
      for (Index const id : drawn(world, rows, 4, 2)) shares.at(id) += 1.0 / 2000;
      check_all_near(shares, {0.1, 0, 0.3, 0.6}, 0.05, 0.02);
      CHECK(shares[1] == 0);
    });
  }
}

/// On CPUs `work` must throw. On GPUs it must leave a NaN in each of `results`.
template <class Error>
void check_flagged(Group const& group, std::function<void()> const& work, std::string_view message,
                   std::initializer_list<float const*> results) {
  if (host_sees_ids) return check_throws<Error>(work, {message});
  work();
  for (float const* result : results) CHECK(std::isnan(download(group, result, 1)[0]));
}

TEST_CASE("an id outside the vocabulary is an error or a NaN on every rank, and never a zero") {
  once_on_ranks(2, [](Group& world) {
    Stream const stream = world.stream();
    sl::SplitVocabulary const padded{5, 1, sl::even_share(6, world.rank(), 2)};
    sl::SplitLookup lookup{world, padded, {.width = 1}};
    sl::SplitCrossEntropy loss{world, padded};
    auto const check_loss_of = [&]<class Error>(Error const& /*kind*/, Index target,
                                                std::string_view message) {
      auto const logits = upload_as<float>(world, {1, 2, 3});
      auto const mean = upload_as<float>(world, {0});
      auto const both = [&] {
        loss.forward(logits, upload(world, std::vector{target}), {mean.data()}, stream);
        loss.backward(logits, logits, {}, stream);
      };
      check_flagged<Error>(world, both, message, {mean.data(), logits.data()});
    };
    for (Index const id : {Index{-1}, Index{5}, (Index{1} << 32) + 1}) {
      auto const ids = upload(world, std::vector{id});
      auto const table = upload_as<float>(world, {1, 2, 3});
      auto const row = upload_as<float>(world, {0});
      std::string const text = std::to_string(id);
      check_flagged<sl::UsageError>(world, [&] { lookup.backward(ids, row, table, {}, stream); },
                                    text, {table.data()});
      check_flagged<sl::UsageError>(world, [&] { lookup.forward(table, ids, row, stream); }, text,
                                    {row.data()});
      check_loss_of(sl::UsageError{""}, id, text);
    }
    check_loss_of(sl::MismatchError{""}, world.rank(), "differ in the target");
    for (Doubles const& row : {Doubles{1, no_number, 2}, Doubles(3, -unbounded)}) {
      if (host_sees_ids) CHECK_THROWS_AS(drawn(world, row, 3, 1), sl::NumericError);
      if (!host_sees_ids) CHECK(drawn(world, row, 3, 1)[0] == -1);
    }
  });
}

TEST_CASE("a logit that is NaN or infinite reaches the loss on every rank") {
  once_on_ranks(2, [](Group& world) {
    sl::SplitCrossEntropy loss{world, {200, 1}};
    for (double const bad : {no_number, -no_number, unbounded}) {
      Doubles row(100);
      if (world.rank() == 1) row[17] = bad;
      auto const mean = upload_as<float>(world, {0});
      loss.forward(upload_as<float>(world, row), upload(world, std::vector{3}), {mean.data()},
                   world.stream());
      CHECK(std::isnan(doubles_in(world, mean)[0]));
    }
  });
}

TEST_CASE("a vocabulary that cannot work, and arrays that do not suit it, are refused") {
  once_on_ranks(2, [](Group& world) {
    auto const make = [&](sl::SplitVocabulary const& vocabulary, Index pitch = 0) {
      return [=] { return sl::SplitCrossEntropy{world, vocabulary, {.pitch = pitch}}; };
    };
    check_throws<sl::MismatchError>(make({6 + world.rank(), 2}), {"size 6", "size 7"});
    check_throws<sl::UsageError>(make({6}), {"max_tokens"});
    check_throws<sl::ShapeError>(make({6, 2, sl::Range{0, 6}}), {"[0, 6), [0, 6)", "follow"});
    check_throws<sl::ShapeError>(make({7, 2, sl::even_share(6, world.rank(), 2)}), {"reach 7"});
    check_throws<sl::ShapeError>(make({7, 2}, 3), {"pitch", "4 columns"});

    Stream const stream = world.stream();
    auto loss = make({6, 2})();
    sl::SplitLookup lookup{world, {6, 2}, {.width = 2}};
    auto const memory = upload_as<float>(world, Doubles(16));
    auto const ids = upload(world, std::vector{1, 2});
    auto const at = [&](Index first, Index count) {
      return sl::TensorView{memory.data() + first, {count}};
    };
    check_throws<sl::ShapeError>([&] { lookup.forward(at(0, 12), ids, at(12, 4), stream); },
                                 {"table", "needs 6"});
    check_throws<sl::UsageError>([&] { lookup.forward(at(0, 6), ids, at(5, 4), stream); },
                                 {"overlaps"});
    check_throws<sl::ShapeError>([&] { loss.forward(at(0, 12), ids, {}, stream); }, {"needs 6"});
    check_throws<sl::ShapeError>(
        [&] { loss.forward(at(0, 9), upload(world, std::vector(3, 0)), {}, stream); },
        {"max_tokens is 2"});
    auto const backward = [&](Index logits, Index gradient) {
      return [&, logits, gradient] { loss.backward(at(logits, 6), at(gradient, 6), {}, stream); };
    };
    check_throws<sl::UsageError>(backward(0, 0), {"Call forward first"});
    loss.forward(at(0, 6), ids, {}, stream);
    check_throws<sl::UsageError>(backward(6, 6), {"its last forward"});
    check_throws<sl::UsageError>(backward(0, 1), {"overlap"});
    backward(0, 0)();
    check_throws<sl::UsageError>(backward(0, 0), {"overwritten"});
  });
}

}  // namespace
}  // namespace test
