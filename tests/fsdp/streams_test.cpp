#include <shardlib/optim/sgd.hpp>
#include <shardlib/tensor/parameter_list.hpp>

#include <array>
#include <optional>
#include <vector>

#include "cuda_double/control.hpp"
#include "support/bags.hpp"
#include "support/mesh_engine.hpp"

// On the double only. Each scenario spreads its calls over streams, and runs with each stream
// starved in turn, so that every wait in the library is the only thing between some pair of
// operations. checks/waits.py holds the tests to that.

namespace {

using test::Group;
using test::Index;
using Toy = test::ToyEngine<test::ExactBf16>;
using Streams = std::array<sl::Cuda::Stream, 4>;

/// The scenario itself makes `made_streams` more, before any other.
void with_each_stream_starved(std::function<void(Group&, Streams&)> const& scenario,
                              int made_streams = 0) {
  test::once_on_ranks(2, [&](Group& world) {
    Streams own;
    for (auto* const starved :
         {own[0].get(), own[1].get(), own[2].get(), own[3].get(), world.stream().get(),
          world.side_stream().get(), sl::detail::gather_stream_of(world).get()}) {
      cuda_double::set_schedule(cuda_double::Schedule::eager);
      cuda_double::starve(starved);
      scenario(world, own);
      for (auto const& stream : own) world.synchronize(stream);
    }
    for (int made = 0; made < made_streams; ++made) {
      cuda_double::starve_by_index(cuda_double::streams_created() + made);
      scenario(world, own);
    }
  });
}

/// Waits for `stream` alone, and reads on a stream that has no other work.
template <class T>
T first_after(Group const& world, test::Stream stream, T const* data) {
  T value{};
  world.synchronize(stream);
  sl::Cuda::copy(&value, data, sizeof(T), sl::Cuda::Stream{});
  return value;
}

struct FillBf16 {
  sl::bf16* data;
  float value;
  void operator()(Index i) const { data[i] = sl::bf16{value}; }
};

void fill_gradients(Toy& toy, sl::Unit unit, float value, test::Stream stream) {
  std::span const flat = toy.fsdp.acquire_gradients(unit, stream).flat();
  sl::for_each(stream, std::ssize(flat), FillBf16{flat.data(), value});
  toy.fsdp.finish_backward(unit, stream);
}

/// One weight of 1 and its gradient of 1, in an engine's own memory.
struct OneWeight {
  explicit OneWeight(Group const& world)
      : both{test::upload(world, std::vector{1.0F, 1.0F})}, list{world} {
    list.add("w", {}, both.data(), both.data() + 1, {.primary = world.rank() == 0});
  }
  sl::Buffer<float, sl::Cuda> both;
  sl::ParameterList<sl::Cuda> list;
};

}  // namespace

TEST_CASE("forward, backward and step may each have a stream") {
  with_each_stream_starved([](Group& world, Streams& streams) {
    for (auto const strategy : {sl::Strategy::full_shard, sl::Strategy::no_shard}) {
      Toy plain{world, {.strategy = strategy}};
      Toy spread{world, {.strategy = strategy}};
      for (int step = 0; step < 3; ++step) plain.step(2, world.stream());
      std::vector<float> expected;
      plain.for_each_weight([&](Index, float value) { expected.push_back(value); });
      sl::Cuda::Event activations;
      for (int step = 0; step < 3; ++step) {
        sl::detail::order_after<sl::Cuda::Event, test::Stream>(streams[0], streams[1], activations);
        spread.forward(streams[0]);
        sl::detail::order_after<sl::Cuda::Event, test::Stream>(streams[1], streams[0], activations);
        spread.backward(world.rank(), streams[1]);
        sl::step(spread.adamw, sl::Clip<sl::L2>{Toy::toy_max_norm}, streams[2 + step % 2]);
      }
      std::vector<float> weights;
      spread.for_each_weight([&](Index, float value) { weights.push_back(value); });
      CHECK(weights == expected);
    }
  });
}

TEST_CASE("a write, a gather into the caller's memory and a destructor each keep their order") {
  with_each_stream_starved([](Group& world, Streams& streams) {
    for (auto const strategy : {sl::Strategy::full_shard, sl::Strategy::no_shard}) {
      std::optional<Toy> made{std::in_place, world, sl::ShardingOptions{.strategy = strategy}};
      Toy& toy = *made;
      auto const saved = std::move(toy.saved);
      auto const own =
          test::upload(world, std::vector<sl::bf16>(toy.fsdp.handle({}).layout().size()));
      world.synchronize(world.stream());
      auto const copy_first = [&](auto parameters, Index to, test::Stream stream) {
        sl::for_each(stream, 1,
                     test::ToyForward<sl::bf16>{parameters[{0}].data(), saved.data() + to});
      };

      sl::for_each(streams[0], own.size(), FillBf16{own.data(), 9});
      copy_first(toy.fsdp.gather_into({}, own, streams[0]), 0, streams[0]);
      CHECK(std::abs(first_after(world, streams[0], saved.data())) < 3);

      toy.fsdp.begin_access(streams[1]);
      auto const& root = toy.fsdp.handle({});
      sl::Cuda::zero(root.master_slice(), root.layout().slice_size() * sizeof(float), streams[1]);
      toy.fsdp.end_write(streams[1]);
      sl::Cuda::copy(saved.data() + 1, saved.data(), sizeof(float), streams[2]);
      toy.fsdp.forward({}, streams[2],
                       [&](auto parameters) { copy_first(parameters, 1, streams[2]); });
      made.reset();
      CHECK(first_after(world, streams[2], saved.data() + 1) == 0);
    }
  });
}

TEST_CASE("gradients alone are ordered against reductions, and against a discarded step") {
  with_each_stream_starved([](Group& world, Streams& streams) {
    Toy toy{world, {}};
    double const root_of_count = std::sqrt(toy.model.numel());
    auto const give = [&](float value, float weight, test::Stream stream) {
      toy.fsdp.begin_backward_pass({.weight = weight}, streams[3]);
      for (std::size_t unit = 0; unit < toy.fsdp.unit_count(); ++unit)
        fill_gradients(toy, {unit}, value, stream);
    };
    give(1, 1, streams[0]);
    give(5, 3, streams[0]);
    auto const first = sl::measure(toy.adamw, streams[1]);
    sl::discard(toy.adamw, streams[1]);
    give(2, 1, streams[2]);
    CHECK(first.read().grad_norm == doctest::Approx(4 * root_of_count));
    CHECK(sl::measure(toy.adamw, streams[1]).read().grad_norm ==
          doctest::Approx(2 * root_of_count));
  });
}

TEST_CASE("a reduction waits for whoever has read the last gradients") {
  with_each_stream_starved([](Group& world, Streams& streams) {
    Toy toy{world, {}};
    fill_gradients(toy, {}, 1, streams[0]);
    toy.fsdp.begin_access(streams[1]);
    sl::Cuda::copy(toy.saved.data(), toy.fsdp.handle({}).gradient_slice(), sizeof(float),
                   streams[1]);
    toy.fsdp.end_write(streams[1]);
    toy.fsdp.clear_gradients(streams[2]);
    fill_gradients(toy, {}, 5, streams[2]);
    world.synchronize(world.side_stream());
    CHECK(first_after(world, streams[1], toy.saved.data()) == 2);
  });
}

TEST_CASE("offloaded chunks take turns in their buffers") {
  auto const weights_of = [](auto&& toy, test::Stream stream) {
    toy.world.synchronize(toy.world.stream());
    for (int step = 0; step < 2; ++step) toy.step(2, stream);
    std::vector<float> weights;
    toy.for_each_weight([&](Index, float value) { weights.push_back(value); });
    return weights;
  };
  auto const compare = [&](Group& world, Streams& streams) {
    auto const streamed =
        weights_of(test::ToyEngine<test::ExactBf16, sl::Pinned>{world, {}}, streams[0]);
    CHECK(streamed == weights_of(Toy{world, {}}, world.stream()));
  };
  with_each_stream_starved(compare, 2);
}

TEST_CASE("an optimizer orders its own steps, readers and destruction") {
  with_each_stream_starved([](Group& world, Streams& streams) {
    OneWeight weight{world};
    {
      sl::Sgd sgd{weight.list, {.lr = 1, .momentum = 1}};
      sl::step(sgd, sl::NoClip{}, streams[0]);
      sl::step(sgd, sl::NoClip{}, streams[1]);
      sgd.begin_access(streams[2]);
      CHECK(first_after(world, streams[2], static_cast<float*>(sgd.shards().back().data)) == 2);
      sl::step(sgd, sl::NoClip{}, streams[3]);
    }
    CHECK(first_after(world, streams[3], weight.both.data()) == 1 - 1 - 2 - 3);
  });
}

TEST_CASE("offload, no_sync and kept units keep their order on any streams") {
  with_each_stream_starved([](Group& world, Streams& streams) {
    sl::FullySharded<test::ExactBf16, sl::Cuda, sl::Pinned> fsdp{
        world, test::toy_model(), sl::wrap::ByKind{"Block"}, {.limit_all_gathers = 1}};
    sl::Sgd sgd{fsdp, {.lr = 1}};
    auto const seen = test::upload(world, std::vector{0.0F});
    world.synchronize(world.stream());
    sl::TensorId const scalar{1};
    for (int pass = 0; pass < 3; ++pass) {
      sl::Scope const mode = pass == 0 ? fsdp.no_sync() : sl::Scope{nullptr};
      fsdp.begin_backward_pass({}, streams[pass]);
      sl::bf16* const gradient = fsdp.acquire_gradients({}, streams[pass])[scalar].data();
      sl::for_each(streams[pass], 1, FillBf16{gradient, float(pass + 1)});
      fsdp.finish_backward({}, streams[pass]);
    }
    sl::step(sgd, sl::NoClip{}, streams[3]);
    {
      auto const scope = fsdp.keep_gathered();
      fsdp.forward({}, streams[0], [&](auto parameters) {
        sl::for_each(streams[0], 1,
                     test::ToyForward<sl::bf16>{parameters[scalar].data(), seen.data()});
      });
    }
    world.synchronize(sl::detail::gather_stream_of(world));
    CHECK(first_after(world, streams[0], seen.data()) == 0.25 - 2);
  });
}

TEST_CASE("a lookup's output, its gradient and the step may each have a stream") {
  with_each_stream_starved([](Group& world, Streams& streams) {
    sl::Tables const declared{
        {"t", 4, 1, sl::DType::float32, sl::Pooling::sum, {}, sl::init::Uniform{3, 3}}};
    auto tables = sl::maybe_shard(world, declared);
    sl::SparseOptimizer sgd{tables, sl::rows::Sgd{}, {.lr = 0.25}};
    sl::Lookup lookup{tables};
    test::Bags const bags{{"t"}, {1}, {2}};
    for (int step = 0; step < 2; ++step) {
      float const* const output = lookup.forward(bags, streams[0])["t"].data;
      sl::Cuda::copy(lookup.gradients(streams[0])["t"].data, output, sizeof(float), streams[0]);
      lookup.backward(streams[0]);
      sl::step(sgd, sl::NoClip{}, streams[1]);
    }
    CHECK(first_after(world, streams[2], lookup.forward(bags, streams[2])["t"].data) ==
          3 * 0.75 * 0.75);
  });
}

TEST_CASE("each prefetch mode, and a recomputed forward, gathers a unit once a pass") {
  test::once_on_ranks(2, [](Group& world) {
    auto const collectives = [&](sl::BackwardPrefetch prefetch, bool recomputes) {
      Toy toy{world, {.backward_prefetch = prefetch}, test::toy_model(6)};
      auto const nothing = [](auto... /*views*/) {};
      toy.forward(world.stream());
      auto const before = cuda_double::counters().collectives;
      toy.fsdp.backward({}, world.stream(), [&](auto... /*views*/) {
        for (std::size_t unit = 6; unit > 0; --unit) {
          if (recomputes) toy.fsdp.forward({unit}, world.stream(), nothing);
          toy.fsdp.backward({unit}, world.stream(), nothing);
        }
      });
      return cuda_double::counters().collectives - before;
    };
    collectives(sl::BackwardPrefetch::off, false);  // the first reduction allocates scratch
    auto const on_demand = collectives(sl::BackwardPrefetch::off, false);
    for (auto const prefetch : {sl::BackwardPrefetch::before, sl::BackwardPrefetch::after}) {
      CHECK(collectives(prefetch, false) == on_demand);
      CHECK(collectives(prefetch, true) == on_demand);
    }
  });
}

TEST_CASE("reductions on different streams take turns in a group's scratch, even as it grows") {
  with_each_stream_starved([](Group& world, Streams& streams) {
    Group const fresh = world.split(0).value_or(world);
    std::vector<sl::Buffer<float, sl::Cuda>> data;
    for (int i = 0; i < 3; ++i)
      data.push_back(test::upload(world, std::vector(i < 2 ? 100 : 900, float(i + 1))));
    world.synchronize(world.stream());
    for (int i = 0; i < 3; ++i)
      fresh.all_reduce<sl::Native, sl::bf16>(data[i], data[i], {}, streams[i]);
    for (int i = 0; i < 3; ++i)
      CHECK(first_after(world, streams[i], data[i].data()) == 2 * (i + 1));
  });
}

TEST_CASE("a steady step never waits, reads or allocates, and launches by units, not tensors") {
  test::once_on_ranks(2, [](Group& world) {
    auto const launches = [&](int blocks, int extra_tensors) {
      test::ToyEngine<test::Bf16> toy{world, {}, test::toy_model(blocks, extra_tensors)};
      auto const step = [&] {
        auto const nothing = [](auto... /*views*/) {};
        toy.fsdp.idle(sl::Pass::forward, world.stream());
        for (std::size_t unit = toy.fsdp.unit_count(); unit-- > 0;)
          toy.fsdp.backward({unit}, world.stream(), nothing);
        sl::step(toy.adamw, sl::Clip<sl::L2>{1}, world.stream());
      };
      step();
      auto const before = cuda_double::counters();
      step();
      auto const after = cuda_double::counters();
      CHECK(after.allocations == before.allocations);
      CHECK(after.host_waits == before.host_waits);
      CHECK(after.device_to_host_copies == before.device_to_host_copies);
      return after.launches + after.collectives - before.launches - before.collectives;
    };
    CHECK(launches(4, 0) == launches(4, 50));
    CHECK(launches(8, 0) - launches(4, 0) == 4 * 6);  // two gathers and a reduction of four steps
  });
}

TEST_CASE("a step on a mesh keeps its order on any streams, and after the first never waits") {
  auto const train = [](test::MeshEngine<>& engine, test::Stream for_steps) {
    sl::AdamW adamw{engine.fsdp, {}};
    auto const step = [&] {
      engine.passes(2);
      sl::step(adamw, sl::Clip<sl::L2>{1e9}, for_steps);
      return cuda_double::counters();
    };
    auto const first = step();
    auto const second = step();
    CHECK(second.host_waits == first.host_waits);
    CHECK(second.allocations == first.allocations);
  };
  with_each_stream_starved([&](Group& world, Streams& streams) {
    test::MeshEngine<> whole{test::alone_in(world), {}, test::mesh_model(1, 1)};
    train(whole, world.stream());
    test::Wholes const expected = test::wholes_of(whole.fsdp.group(), whole.fsdp);
    test::MeshEngine<> engine{test::mesh_of(world, 2), {}, test::mesh_model(1, 1)};
    world.synchronize(world.stream());
    engine.stream = streams[0];
    train(engine, streams[1]);
    test::check_held(world, engine.fsdp, expected);
  });
}

TEST_CASE("offload on a mesh gives the same weights, and a steady step never waits") {
  test::once_on_ranks(2, [](Group& world) {
    auto const train = [&](auto& engine) {
      sl::AdamW adamw{engine.fsdp, {}};
      std::size_t waits = 0;
      for (int step = 0; step < 2; ++step) {
        waits = cuda_double::counters().host_waits;
        engine.passes(2);
        sl::step(adamw, sl::Clip<sl::L2>{1}, world.stream());
      }
      CHECK(cuda_double::counters().host_waits == waits);
    };
    test::MeshEngine<> plain{test::mesh_of(world, 2)};
    test::MeshEngine<test::ExactFp32, sl::Pinned> offloaded{test::mesh_of(world, 2)};
    train(plain);
    train(offloaded);
    test::check_held(world, offloaded.fsdp, test::wholes_of(world, plain.fsdp));
  });
}
