#include "common.hpp"

namespace pin {
namespace {

static_assert(are_first(sl::ReduceOp::sum, sl::ReduceOp::max, sl::ReduceOp::min));
static_assert(std::is_same_v<World, sl::Group<sl::Cpu>>);
static_assert(std::is_same_v<sl::DefaultAlgorithm<sl::Cpu>, sl::Ordered>);

/// An algorithm of the user's, which passes its calls on.
struct Relayed {
  template <class In, class Out, class Reduce>
  static void reduce_scatter(World const& group, sl::Reduction<In, Out, Reduce> const& reduction,
                             sl::Cpu::StreamRef stream) {
    sl::Ordered::reduce_scatter(group, reduction, stream);
  }
  template <class In, class Out, class Reduce>
  static void all_reduce(World const& group, sl::Reduction<In, Out, Reduce> const& reduction,
                         sl::Cpu::StreamRef stream) {
    sl::Reduction<In, Out, Reduce> const copy{.input = reduction.input,
                                              .output = reduction.output,
                                              .count = reduction.count,
                                              .options = reduction.options};
    sl::Native::all_reduce(group, copy, stream);
  }
};

static_assert(sl::ReductionAlgorithm<Relayed, World> && sl::ReductionAlgorithm<sl::Native, World>);

TEST_CASE("collectives") {
  static_assert(are_first(sl::RanksAs::threads, sl::RanksAs::processes));
  sl::LaunchOptions const options{.ranks_as = sl::RanksAs::threads,
                                  .timeout = 1min,
                                  .zero_copy = false,
                                  .chunk_bytes = 4096,
                                  .allocator = sl::Cpu::default_allocator()};
  sl::launch(2, options, [&](World& world) {
    bool const is_first = world.rank() == 0;
    sl::Cpu::StreamRef const stream = world.stream();
    CHECK(world.size() == 2);
    CHECK(world.allocator() == options.allocator);
    Floats const own = is_first ? Floats{1, 2} : Floats{10, 20};

    sl::Buffer<float> const all = world.allocate<float>(4);
    world.all_gather(own, all, stream);
    world.barrier(stream);
    world.synchronize(stream);
    CHECK(Floats(all.begin(), all.end()) == Floats{1, 2, 10, 20});

    Floats two(2);
    world.all_reduce(own, two);
    CHECK(two == Floats{11, 22});
    Floats const weights{2, 0.5};
    sl::ReduceOptions const weighted{
        .op = sl::ReduceOp::sum, .accumulate = true, .weights = weights.data(), .label = "more"};
    world.all_reduce<Relayed, float>(own, two, weighted, stream);
    CHECK(two == Floats{18, 36});
    Floats one(1);
    world.reduce_scatter(own, one);
    CHECK(one[0] == (is_first ? 11 : 22));
    world.reduce_scatter<Relayed, float>(own, one, {.op = sl::ReduceOp::max}, stream);
    CHECK(one[0] == (is_first ? 10 : 20));

    world.broadcast(one, 1, stream);
    CHECK(one[0] == 20);
    world.all_to_all(own, two, stream);
    CHECK(two == (is_first ? Floats{1, 10} : Floats{2, 20}));
    Indices const counts = is_first ? Indices{0, 2} : Indices{2, 0};
    world.all_to_all(own, counts, two, counts, stream);
    CHECK(two == (is_first ? Floats{10, 20} : Floats{1, 2}));
    is_first ? world.receive(one, 1, stream) : world.send(Floats{5}, 0, stream);
    CHECK(one[0] == (is_first ? 5 : 20));

    World const reversed = world.split(0, -world.rank()).value_or(world);
    CHECK(reversed.rank() == 1 - world.rank());
    CHECK(reversed != world);
    CHECK(!world.split(-1));
  });
}

TEST_CASE("the host channel, meshes and threads") {
  on_ranks(2, [](World& world) {
    sl::HostChannel const host = world.host();
    CHECK(host.rank() == world.rank());
    CHECK(host.size() == 2);
    CHECK(host.all_gather("ranks", sl::Index{world.rank()}) == Indices{0, 1});
    CHECK(host.all_gather_lists("lists", Indices(world.rank(), 7)).back() == Indices{7});
    CHECK(host.broadcast("text", std::to_string(world.rank()), 1) == "1");
    host.agree("options", "the same");
    CHECK_THROWS_AS(host.together("work",
                                  [&] {
                                    if (world.rank() == 1) throw sl::FileError{"lost"};
                                  }),
                    sl::FileError);

    sl::AnyGroup const any{world, world.stream()};
    any.synchronize();
    CHECK(any.rank() == any.host().rank());
    CHECK(sl::AnyGroup{world}.size() == 2);
    CHECK(any.stream() == world.stream().native());
    CHECK(any.memory() == sl::Memory::host);

    sl::Mesh<sl::Cpu> const mesh{world,
                                 {sl::MeshAxis{.name = "pipeline", .size = 2}, {"shard", 1}}};
    CHECK(mesh.world() == world);
    CHECK(mesh.has("shard"));
    CHECK(mesh.coordinate("pipeline") == world.rank());
    CHECK(mesh.along("pipeline").size() == 2);
    CHECK(mesh.slice("pipeline").size() == 1);
    CHECK(sl::with_threads(world, 2).rank() == world.rank());
  });
}

TEST_CASE("a transport of the user's") {
  static_assert(requires { sl::Message{.peer = 0, .data = nullptr, .bytes = 4}; });
  on_ranks(2, [](World& world) {
    auto const bytes_of = [](sl::Message const& message) {
      return std::span{static_cast<std::byte*>(message.data), message.bytes};
    };
    sl::Exchange const exchange = [&](std::span<sl::Message const> sends,
                                      std::span<sl::Message const> receives,
                                      std::chrono::milliseconds /*timeout*/) {
      for (int const sender : {0, 1}) {
        for (sl::Message const& each : sender == world.rank() ? sends : receives) {
          sender == world.rank() ? world.send(bytes_of(each), each.peer)
                                 : world.receive(bytes_of(each), each.peer);
        }
      }
    };
    sl::CustomOptions const options{.timeout = 1min, .check_calls = true, .allocator = nullptr};
    World const custom = sl::custom_group(world.rank(), 2, exchange, options);
    Floats values{1.5};
    custom.all_reduce(values, values);
    CHECK(values[0] == 3);
  });
}

TEST_CASE("a process that no launcher started") {
  using enum sl::LauncherKind;
  static_assert(are_first(none, torchrun, mpirun, srun));
  sl::Launcher const alone{.kind = none,
                           .rank = 0,
                           .size = 1,
                           .local_rank = 0,
                           .local_size = 1,
                           .job = "",
                           .address = "",
                           .port = 0,
                           .has_store = false,
                           .offers_mpi = false};
  sl::Launcher const found = sl::find_launcher();
  REQUIRE(found.kind == alone.kind);
  CHECK(found.size == alone.size);

  CHECK(sl::connect().size() == 1);
  sl::ConnectOptions const options{
      .timeout = 1min, .force_mpi = false, .check_calls = true, .allocator = nullptr};
  int ranks = 0;
  sl::connect(options, [&](World& world) { ranks = world.size(); });
  CHECK(ranks == 1);
}

TEST_CASE("a trace") {
  Scratch const scratch;
  on_ranks(2, [&](World& world) {
    sl::Trace trace{world, scratch / "trace.json", 1000};
    {
      sl::Scope const outer = trace.span("outer");
      sl::Scope const inner = trace.span("inner", world.stream());
      world.barrier();
    }
    sl::TraceSummary const summary = trace.finish();
    CHECK(summary.seconds > 0);
    CHECK(summary.exposed_seconds.size() == 2);
    CHECK(summary.slowest_rank < 2);
    CHECK(summary.dropped_spans == 0);
    CHECK(!to_string(summary).empty());
  });
  CHECK(fs::file_size(scratch / "trace.json") > 0);
}

TEST_CASE("codecs") {
  using sl::BlockCodec, sl::Wire;
  static_assert(
      are_first(Wire::fp32, Wire::fp16, Wire::bf16, Wire::fp8, Wire::fp8_rowwise, Wire::int8));
  static_assert(are_first(BlockCodec::none, BlockCodec::int8, BlockCodec::fp8, BlockCodec::int4));
  static_assert(sl::to_string(Wire::fp8_rowwise) == "fp8_rowwise");
  static_assert(sl::to_string(BlockCodec::int4) == "int4");
  CHECK(sl::RowCodec{.wire = Wire::fp32, .scale = 1} == sl::RowCodec{});
}

}  // namespace
}  // namespace pin
