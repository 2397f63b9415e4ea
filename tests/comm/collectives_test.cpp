#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "support/harness.hpp"

namespace {

using test::Group;
using test::Index;

/// Empty, odd, a multiple of every rank count's blocks, and longer than a staging window.
/// The checks' work grows with the cube of the ranks, so the last is for up to five.
std::vector<Index> collective_counts(Group const& world) {
  std::vector<Index> counts{0, 1, 20, 1013, 7680};
  if (world.size() <= 5) counts.push_back(70'001);
  return counts;
}

template <class T, class Value>
std::vector<T> tabulate(Index count, Value value) {
  std::vector<T> values;
  for (Index i = 0; i < count; ++i) values.push_back(static_cast<T>(value(i)));
  return values;
}

/// Magnitudes vary widely, so a sum in any other order has other bits.
float element(int rank, Index i) {
  return static_cast<float>((i * 37 + rank * 101) % 2003 - 1001) /
         static_cast<float>(3 + rank * rank * 50);
}

/// Ranks mix the group's own memory with adopted memory, in every way over the counts.
template <class T>
sl::Buffer<T, test::Place> place(Group const& world, std::vector<T> const& values) {
  auto shared = world.allocate<T>(std::ssize(values));
  test::upload(world, shared.data(), values);
  bool const adopts = values.size() % 2 == 1 && world.rank() % 2 == 1;
  return adopts ? test::upload(world, values) : std::move(shared);
}

template <class T = float>
auto elements_of(Group const& world, Index count) {
  return place(world, tabulate<T>(count, [&](Index i) { return element(world.rank(), i); }));
}

/// The strict left fold of contributions that were rounded to `Wire`.
template <class Wire = float>
std::vector<float> folded(int ranks, Index first, Index count) {
  return tabulate<float>(count, [&](Index i) {
    float sum = 0;
    for (int rank = 0; rank < ranks; ++rank) sum += static_cast<Wire>(element(rank, first + i));
    return sum;
  });
}

float largest_gap(std::vector<float> const& a, std::vector<float> const& b) {
  float gap = 0;
  for (std::size_t i = 0; i < a.size(); ++i) {
    gap = std::isnan(a[i]) ? std::numeric_limits<float>::infinity()
                           : std::max(gap, std::abs(a[i] - b[i]));
  }
  return gap;
}

void check_all_gather(Group const& world, Index count) {
  auto const expected = tabulate<float>(count * world.size(), [&](Index i) {
    return element(static_cast<int>(i / count), i % count);
  });
  auto const input = elements_of(world, count);
  auto const output = place(world, std::vector<float>(expected.size()));
  world.all_gather(input, output, world.stream());
  CHECK(test::download(world, output) == expected);

  std::span const own{output.data() + count * world.rank(), static_cast<std::size_t>(count)};
  test::Place::zero(output.data(), output.bytes(), world.stream());
  test::Place::copy(own.data(), input.data(), input.bytes(), world.stream());
  world.all_gather(own, output, world.stream());
  CHECK(test::download(world, output) == expected);
}

void check_broadcast(Group const& world, Index count) {
  int const root = static_cast<int>(count % world.size());
  auto const data = elements_of(world, count);
  world.broadcast(data, root, world.stream());
  CHECK(test::download(world, data) ==
        tabulate<float>(count, [&](Index i) { return element(root, i); }));
}

void check_all_to_all(Group const& world, Index count) {
  auto const input = elements_of(world, count * world.size());
  auto const output = place(world, std::vector<float>(static_cast<std::size_t>(input.size())));
  world.all_to_all(input, output, world.stream());
  CHECK(test::download(world, output) == tabulate<float>(input.size(), [&](Index i) {
          return element(static_cast<int>(i / count), world.rank() * count + i % count);
        }));
}

void check_uneven_all_to_all(Group const& world, Index count) {
  auto const length = [&](int from, int to) { return count * ((from + 2 * to) % 3) / 2; };
  std::vector<Index> sends;
  std::vector<Index> receives;
  std::vector<float> sent;
  std::vector<float> expected;
  for (int peer = 0; peer < world.size(); ++peer) {
    sends.push_back(length(world.rank(), peer));
    receives.push_back(length(peer, world.rank()));
    for (Index i = 0; i < sends.back(); ++i) sent.push_back(element(world.rank(), i + peer));
    for (Index i = 0; i < receives.back(); ++i) expected.push_back(element(peer, i + world.rank()));
  }
  sent.resize(static_cast<std::size_t>(count * world.size()));
  auto const output = test::upload(world, std::vector<float>(expected.size()));
  world.all_to_all(place(world, sent), sends, output, receives, world.stream());
  CHECK(test::download(world, output) == expected);
}

/// Rank 0 sends to everyone, twice, and then hears back.
void check_send_and_receive(Group const& world, Index count) {
  auto const data = elements_of(world, count);
  auto const heard = test::upload(world, std::vector<float>(static_cast<std::size_t>(count)));
  auto const expect = [&](int from) {
    world.receive(heard, from, world.stream());
    CHECK(test::download(world, heard) ==
          tabulate<float>(count, [&](Index i) { return element(from, i); }));
  };
  if (world.rank() == 0) {
    for (int turn = 0; turn < 2 * (world.size() - 1); ++turn) {
      world.send(data, 1 + turn % (world.size() - 1), world.stream());
    }
    for (int peer = world.size() - 1; peer > 0; --peer) expect(peer);
  } else {
    expect(0);
    expect(0);
    world.send(data, 0, world.stream());
  }
}

/// Values go round a ring, and then down a line, whose ends have one peer.
void check_exchange(Group const& world, Index count) {
  int const next = (world.rank() + 1) % world.size();
  int const previous = (world.rank() + world.size() - 1) % world.size();
  auto const data = elements_of(world, count);
  auto const expected = tabulate<float>(count, [&](Index i) { return element(previous, i); });
  std::vector<float> const zeros(expected.size());
  auto const heard = test::upload(world, zeros);
  world.exchange(data, next, heard, previous, world.stream());
  CHECK(test::download(world, heard) == expected);
  test::upload(world, heard.data(), zeros);
  world.exchange(data, next > 0 ? std::optional{next} : std::nullopt, heard,
                 world.rank() > 0 ? std::optional{previous} : std::nullopt, world.stream());
  CHECK(test::download(world, heard) == (world.rank() > 0 ? expected : zeros));
}

void check_ordered_sums(Group const& world, Index count) {
  auto const input = elements_of(world, count * world.size());
  std::span const own{input.data() + count * world.rank(), static_cast<std::size_t>(count)};
  auto const output = test::upload(world, std::vector<float>(own.size()));
  world.reduce_scatter<sl::Ordered, sl::bf16>(input, output, {}, world.stream());
  CHECK(test::download(world, output) ==
        folded<sl::bf16>(world.size(), count * world.rank(), count));
  world.reduce_scatter<sl::Ordered>(input, own, {}, world.stream());
  CHECK(test::download(world, own) == folded(world.size(), count * world.rank(), count));

  world.all_reduce<sl::Ordered, float>(elements_of<sl::bf16>(world, count), output, {},
                                       world.stream());
  CHECK(test::download(world, output) == folded<sl::bf16>(world.size(), 0, count));
  auto const both = elements_of(world, count);
  world.all_reduce<sl::Ordered>(both, both, {}, world.stream());
  CHECK(test::download(world, both) == folded(world.size(), 0, count));
}

void check_native_sums(Group const& world, Index count) {
  auto const output = test::upload(world, std::vector<float>(static_cast<std::size_t>(count)));
  world.reduce_scatter<sl::Native>(elements_of(world, count * world.size()), output, {},
                                   world.stream());
  CHECK(largest_gap(test::download(world, output),
                    folded(world.size(), count * world.rank(), count)) < 1e-3);
  world.all_reduce<sl::Native, float>(elements_of<sl::bf16>(world, count), output, {},
                                      world.stream());
  CHECK(largest_gap(test::download(world, output), folded<sl::bf16>(world.size(), 0, count)) <
        1e-3);
}

template <class Algorithm, class T>
void check_each_op(Group const& world) {
  int const ranks = world.size();
  auto const input = test::upload(
      world, tabulate<T>(301, [&](Index i) { return (i + world.rank()) % ranks - 2; }));
  auto const output = test::upload(world, std::vector<T>(301));
  auto const check = [&](sl::ReduceOp op, int expected) {
    world.all_reduce<Algorithm>(input, output, {.op = op}, world.stream());
    CHECK(test::download(world, output) == std::vector<T>(301, static_cast<T>(expected)));
  };
  check(sl::ReduceOp::sum, ranks * (ranks - 1) / 2 - 2 * ranks);
  check(sl::ReduceOp::max, ranks - 3);
  check(sl::ReduceOp::min, -2);
}

/// Rank 0 has no data, and its buffer holds NaN.
template <class Algorithm>
void check_weights(Group const& world) {
  auto const weights =
      test::upload(world, tabulate<float>(world.size(), [](Index r) { return r * 1000; }));
  float const own = world.rank() == 0 ? std::numeric_limits<float>::quiet_NaN() : 40'000;
  auto const input = test::upload(world, std::vector<float>(77, own));
  auto const output = test::upload(world, std::vector<float>(77, 1e6));
  world.all_reduce<Algorithm, sl::fp16>(
      input, output, {.accumulate = true, .weights = weights.data()}, world.stream());
  double const expected = 1e6 + 40'000.0 * 500 * world.size() * (world.size() - 1);
  for (float const sum : test::download(world, output))
    CHECK(sum == doctest::Approx(expected).epsilon(2e-3));
}

}  // namespace

TEST_CASE("collectives move the right elements") {
  test::on_each_rank_count([](Group& world) {
    for (Index const count : collective_counts(world)) {
      CAPTURE(count);
      check_all_gather(world, count);
      check_broadcast(world, count);
      check_all_to_all(world, count);
      check_uneven_all_to_all(world, count);
      check_send_and_receive(world, count);
      check_exchange(world, count);
      world.barrier(world.stream());
    }
  });
}

TEST_CASE("two neighbours send each other 64 MiB at once") {
  test::once_on_ranks(2, [](Group& world) {
    constexpr std::size_t bytes = std::size_t{64} << 20;
    auto const marked = [&](int rank) {
      std::string text(bytes, 'x');
      for (std::size_t at = 0; at < bytes; at += 4099) text[at] = static_cast<char>(at + rank);
      return text;
    };
    sl::Buffer<char, test::Place> const sent{bytes, world.stream()};
    sl::Buffer<char, test::Place> const heard{bytes, world.stream()};
    std::string text = marked(world.rank());
    test::Place::copy(sent.data(), text.data(), bytes, world.stream());
    world.exchange(sent, 1 - world.rank(), heard, 1 - world.rank(), world.stream());
    sl::detail::read_back(world, text.data(), heard.data(), bytes, world.stream());
    CHECK((text == marked(1 - world.rank())));
  });
}

TEST_CASE("neither half of an exchange waits for the other") {
  test::on_ranks(3, [](Group& world) {
    constexpr Index count = 300'001;
    auto const data = elements_of(world, count);
    auto const heard = test::upload(world, std::vector<float>(count));
    if (world.rank() == 0) world.exchange(data, 1, heard, 2, world.stream());
    if (world.rank() == 2) {
      for (int const peer : {0, 1}) world.send(data, peer, world.stream());
      return;
    }
    if (world.rank() == 1) {
      for (int const peer : {2, 0}) world.receive(heard, peer, world.stream());
    }
    CHECK(test::download(world, heard) ==
          tabulate<float>(count, [&](Index i) { return element(2 - 2 * world.rank(), i); }));
  });
}

TEST_CASE("Ordered is a strict left fold, and Native is close to it") {
  test::on_each_rank_count([](Group& world) {
    for (Index const count : collective_counts(world)) {
      CAPTURE(count);
      check_ordered_sums(world, count);
      check_native_sums(world, count);
    }
    check_each_op<sl::Ordered, float>(world);
    check_each_op<sl::Ordered, std::int64_t>(world);
    check_each_op<sl::Native, double>(world);
    check_each_op<sl::Native, std::int16_t>(world);
    check_weights<sl::Ordered>(world);
    check_weights<sl::Native>(world);
  });
}

TEST_CASE("subgroups are ordered by key, and work beside their parent") {
  test::on_each_rank_count([](Group& world) {
    int const color = world.rank() == 2 ? -1 : world.rank() % 2;
    auto const part = world.split(color, -world.rank());
    CHECK(part.has_value() == (color >= 0));
    if (part) {
      std::vector<int> members;
      for (int rank = world.size() - 1; rank >= 0; --rank) {
        if (rank != 2 && rank % 2 == color) members.push_back(rank);
      }
      CHECK(part->host().all_gather("a test", world.rank()) == members);
      check_all_gather(*part, 1013);
    }
    check_broadcast(world, 20);
  });
}

TEST_CASE("the host channel spreads disagreements and errors to every rank") {
  test::on_ranks(3, [](Group& world) {
    sl::HostChannel const host = world.host();
    std::string const text(100'000, 'x');
    CHECK(host.broadcast("a test", world.rank() == 2 ? text : "", 2) == text);
    CHECK(host.broadcast("a test", {}, 0).empty());
    test::check_throws<sl::MismatchError>(
        [&] { host.agree("a test", world.rank() == 2 ? "same\nseed 8\n" : "same\nseed 7\n"); },
        {"rank 0 has \"seed 7\"", "rank 2 has \"seed 8\""});
    auto const fail_on_rank_1 = [&] {
      if (world.rank() == 1) throw sl::FileError{"the disk is full"};
    };
    test::check_throws<sl::FileError>([&] { host.together("a test", fail_on_rank_1); },
                                      {"rank 1 failed: the disk is full"});
    check_broadcast(world, 20);
  });
}

TEST_CASE("bad arguments are refused before anything is queued") {
  test::once_on_ranks(2, [](Group& world) {
    auto const stream = world.stream();
    auto const buffer = test::upload(world, std::vector<float>(40));
    auto const run = [&](Index first, std::size_t count) {
      return std::span{buffer.data() + first, count};
    };
    using test::check_throws;
    check_throws<sl::ShapeError>([&] { world.all_gather(run(0, 3), run(10, 7), stream); },
                                 {"all_gather's output has 7 elements, but needs 6"});
    check_throws<sl::ShapeError>([&] { world.reduce_scatter(run(0, 7), run(10, 3), {}, stream); },
                                 {"needs 6"});
    check_throws<sl::UsageError>([&] { world.all_reduce(run(0, 4), run(1, 4), {}, stream); },
                                 {"overlap"});
    check_throws<sl::UsageError>([&] { world.all_to_all(run(0, 4), run(0, 4), stream); },
                                 {"overlap"});
    check_throws<sl::ShapeError>([&] { world.all_to_all(run(0, 3), run(10, 3), stream); },
                                 {"needs 4"});
    check_throws<sl::UsageError>([&] { world.broadcast(buffer, 2, stream); },
                                 {"root is 2", "0 to 1"});
    check_throws<sl::UsageError>([&] { world.send(buffer, world.rank(), stream); }, {"itself"});
    int const peer = 1 - world.rank();
    check_throws<sl::UsageError>([&] { world.exchange(run(0, 4), peer, run(3, 4), peer, stream); },
                                 {"overlap"});
    check_throws<sl::UsageError>(
        [&] { world.exchange(run(0, 4), world.rank(), run(4, 4), peer, stream); }, {"both peers"});
    check_throws<sl::UsageError>([&] { world.exchange(run(0, 4), 2, run(4, 4), peer, stream); },
                                 {"sends to is 2"});
    std::vector<Index> const counts{3, 2};
    check_throws<sl::ShapeError>(
        [&] { world.all_to_all(run(0, 4), counts, run(10, 5), counts, stream); },
        {"cannot hold the counts [3, 2]"});
    check_broadcast(world, 20);
  });
}
