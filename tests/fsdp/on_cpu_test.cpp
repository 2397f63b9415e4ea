#include <shardlib/comm/threads.hpp>

#include <atomic>

#include "support/mailroom.hpp"
#include "support/mesh_engine.hpp"

// What only CPU ranks can show.

namespace {

/// What 2 hosts of 2 ranks send each other in a step of 4 equal units, with bf16 throughout.
double bytes_between_hosts(sl::ShardingOptions const& options) {
  test::Mailroom mailroom;
  std::atomic<std::size_t> total = 0;
  test::once_on_ranks(4, [&](test::Group& threads) {
    std::size_t sent = 0;
    auto const exchange = [&](auto sends, auto receives, auto timeout) {
      for (sl::Message const& out : sends)
        sent += out.peer / 2 != threads.rank() / 2 ? out.bytes : 0;
      mailroom.exchange(threads.rank(), sends, receives, timeout);
    };
    sl::Model model;
    for (std::string const name : {"a", "b", "c", "d"}) {
      model.add(name, {256, 256}, sl::init::Ones{});
      model.mark(name, "Block");
    }
    sl::ShardingOptions one_at_a_time = options;
    one_at_a_time.limit_all_gathers = 1;
    test::ToyEngine<sl::MixedPrecision<sl::bf16, sl::bf16>> toy{
        sl::custom_group(threads.rank(), 4, exchange), one_at_a_time, model};
    sent = 0;
    toy.forward({});
    toy.fsdp.forward({1}, {}, [](auto /*weights*/) {});  // as in a long model, none stays gathered
    std::size_t const forward = std::exchange(sent, 0);
    toy.backward(0, {});
    total += sent + (options.host_copy ? forward : forward * 4 / 5);
  });
  return static_cast<double>(total);
}

}  // namespace

TEST_CASE("two levels, a host copy and the codecs cut the bytes between hosts") {
  constexpr double model = 4 * 256 * 256 * sizeof(sl::bf16);
  // Two gathers and a reduction. With one level, each slice crosses once for each rank over there.
  CHECK(bytes_between_hosts({}) == doctest::Approx(2 * 3 * model).epsilon(0.001));
  double const two_levels = bytes_between_hosts({.ranks_per_host = 2});
  CHECK(two_levels == doctest::Approx(3 * model).epsilon(0.001));
  double const least = bytes_between_hosts({.gather_codec = sl::BlockCodec::int8,
                                            .gradient_codec = sl::BlockCodec::int4,
                                            .ranks_per_host = 2,
                                            .host_copy = true});
  CHECK(two_levels / least == doctest::Approx(3.0 * 128 / (68 + 36)).epsilon(0.002));
}

TEST_CASE("a rank's threads change no bit") {
  sl::Model model = test::toy_model(2, 40);
  model.add("large", {1201, 1003}, sl::init::Uniform{-1, 1});
  test::once_on_ranks(2, [&](test::Group& world) {
    auto const trained = [&](int threads) {
      test::ToyEngine<test::Bf16> toy{sl::with_threads(world, threads), {}, model};
      std::vector<double> figures;
      for (int step = 0; step < 2; ++step)
        figures.push_back(toy.step(2, toy.world.stream()).read().grad_norm);
      toy.for_each_weight([&](sl::Index /*i*/, float weight) { figures.push_back(weight); });
      return figures;
    };
    CHECK(trained(3) == trained(1));
    test::check_throws<sl::UsageError>([&] { sl::with_threads(world, 0); }, {"0 threads"});
  });
}

TEST_CASE("a mesh on a caller's transport trains to the bits of one rank") {
  test::once_on_ranks(4, [](test::Group& world) {
    test::MeshEngine<> alone{test::alone_in(world), {}, test::mesh_model(1)};
    test::MeshEngine<> split{test::mesh_of(world, 2), {}, test::mesh_model(1)};
    for (auto* const engine : {&alone, &split}) {
      sl::AdamW adamw{engine->fsdp, {}};
      for (int step = 0; step < 2; ++step) {
        engine->passes();
        sl::step(adamw, sl::Clip<sl::L2>{1e9});
      }
    }
    test::check_held(world, split.fsdp, test::wholes_of(alone.fsdp.group(), alone.fsdp));
  });
}
