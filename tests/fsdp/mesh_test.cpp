#include <shardlib/optim/adamw.hpp>

#include <functional>
#include <string>
#include <vector>

#include "support/mesh_engine.hpp"

namespace mesh_test {

using namespace test;
using sl::Strategy;

struct Outcome {
  Wholes weights;
  double norm = 0;
};

/// Three steps, of which the second holds its first passes back.
template <class Precision>
double train(MeshEngine<Precision>& engine, bool with_no_sync = false) {
  sl::AdamW adamw{engine.fsdp, {.lr = 0.01}};
  double norm = 0;
  for (int step = 0; step < 3; ++step) {
    if (step == 1) {
      sl::Scope const scope = with_no_sync ? engine.fsdp.no_sync() : sl::Scope{nullptr};
      engine.passes(2);
    }
    engine.passes();
    norm = sl::step(adamw, sl::Clip<sl::L2>{1e9}, engine.stream).read().grad_norm;
  }
  return norm;
}

template <class Precision = ExactFp32>
Outcome on_one_rank(Group const& world, sl::Model<> const& model,
                    sl::ShardingOptions const& options = {}) {
  MeshEngine<Precision> engine{alone_in(world), options, model};
  double const norm = train(engine);
  return {wholes_of(engine.fsdp.group(), engine.fsdp), norm};
}

/// The back ends differ in how many ranks they can start.
void on_ranks_if_there_are(int ranks, std::function<void(Group&)> const& body) {
  if (ranks <= rank_counts().back()) once_on_ranks(ranks, body);
}

TEST_CASE("any mesh trains to the bits of one rank, replicas included") {
  for (auto const [data, tensor, kv_heads] :
       {std::array{1, 2, 2}, {2, 2, 3}, {1, 4, 2}, {2, 3, 1}, {2, 4, 1}, {3, 2, 1}}) {
    CAPTURE(tensor);
    sl::Model<> const model = mesh_model(kv_heads);
    on_ranks_if_there_are(data * tensor, [&, degree = tensor](Group& world) {
      Outcome const expected = on_one_rank<ExactBf16>(world, model);
      MeshEngine<ExactBf16> engine{mesh_of(world, degree), {}, model};
      CHECK(train(engine) == doctest::Approx(expected.norm).epsilon(1e-6));
      check_held(world, engine.fsdp, expected.weights);
    });
  }
}

TEST_CASE("at one tensor degree, the norm has the same bits on any number of data ranks") {
  for (int const data : {2, 3}) {
    on_ranks_if_there_are(2 * data, [&](Group& world) {
      Mesh const mesh = mesh_of(world, 2);
      MeshEngine<> engine{mesh, {}, mesh_model(1)};
      MeshEngine<> one_data_rank{mesh_of(mesh.along("tensor"), 2), {}, mesh_model(1)};
      double const norm = train(engine);
      CHECK(norm == train(one_data_rank));
    });
  }
}

TEST_CASE("every strategy and saving works on a mesh") {
  sl::Model<> const model = mesh_model(1);
  std::vector<sl::ShardingOptions> const all{
      {.strategy = Strategy::shard_grad_op, .copying_gather = true},
      {.strategy = Strategy::no_shard},
      {.strategy = Strategy::hybrid_shard, .check_access = true},
      {.ranks_per_host = 1}};
  on_ranks(4, [&](Group& world) {
    Outcome const expected = on_one_rank(world, model);
    Mesh const mesh{world, {{"tensor", 2}, {"data", 2}}};
    for (sl::ShardingOptions const& options : all) {
      MeshEngine<> engine{mesh, options, model};
      CHECK(engine.fsdp.memory().total() ==
            decltype(engine.fsdp)::memory_needed(mesh, model, sl::wrap::ByKind{"Block"}, options)
                .total());
      CHECK(train(engine, /*with_no_sync=*/true) == doctest::Approx(expected.norm).epsilon(1e-5));
      check_held(world, engine.fsdp, expected.weights, 1e-4F);
    }
  });
  on_ranks_if_there_are(8, [&](Group& world) {
    MeshEngine<> engine{{world, {{"replica", 2}, {"tensor", 2}, {"shard", 2}}},
                        {.strategy = Strategy::hybrid_shard, .data_axes = {"replica", "shard"}},
                        model};
    CHECK(engine.fsdp.shard_ranks() == 2);
    train(engine);
    check_held(world, engine.fsdp, on_one_rank(world, model).weights, 1e-4F);
  });
}

TEST_CASE("two model axes split two dimensions") {
  sl::Model<> model = mesh_model(1);
  model.place("embedding", sl::Split{"other", 1});
  model.place("h.0.qkv", sl::Split{"other", 1});
  model.place("h.0.qkv_by_column", sl::Split{"other", 0});
  model.place("h.1", sl::PartialGradient{"other"});
  on_ranks(4, [&](Group& world) {
    Outcome const expected = on_one_rank(world, model);
    MeshEngine<> engine{{world, {{"other", 2}, {"tensor", 2}}}, {}, model};
    CHECK(train(engine) == doctest::Approx(expected.norm).epsilon(1e-6));
    check_held(world, engine.fsdp, expected.weights);
  });
}

TEST_CASE("an update encodes fused tensors just as a refresh does") {
  once_on_ranks(4, [&](Group& world) {
    for (sl::DType const master : {sl::DType::float32, sl::DType::bfloat16}) {
      MeshEngine<ExactBf16> engine{mesh_of(world, 2),
                                   {.master_dtype = master, .gather_codec = sl::BlockCodec::int8},
                                   mesh_model(1)};
      auto const seen = [&] {
        std::vector<sl::bf16> all;
        engine.fsdp.forward({1}, engine.stream,
                            [&](auto weights) { all = download(world, weights.flat()); });
        return all;
      };
      auto const first = seen();
      train(engine);
      auto const updated = seen();
      engine.fsdp.begin_access(engine.stream);
      engine.fsdp.end_write(engine.stream);
      auto const refreshed = seen();
      CHECK((same_bits(updated, refreshed) && !same_bits(updated, first)));
    }
  });
}

TEST_CASE("first values are those of one rank, from init ops and from readers") {
  sl::Model<> model = mesh_model();
  model.freeze(model.find("h.1.qkv_by_column").value_or(sl::TensorId{}));
  model.place(model.add_frozen<float>("typed", {9, 10}, sl::init::Normal{}),
              sl::Split{"tensor", 1, {4, 6}});
  sl::RangeReader const reader = [](sl::TensorInfo const&, sl::Range range,
                                    std::span<float> values) {
    for (Index i = range.begin; i < range.end; ++i) {
      if (i % 3 != 0) values[static_cast<std::size_t>(i - range.begin)] = static_cast<float>(i);
    }
  };
  for (sl::ShardingOptions const& options :
       std::vector<sl::ShardingOptions>{{.seed = 3},
                                        {.initial_values = reader},
                                        {.initial_values = reader, .sync_module_states = true}}) {
    once_on_ranks(4, [&](Group& world) {
      MeshEngine<> whole{alone_in(world), options, model};
      Wholes const expected = wholes_of(whole.fsdp.group(), whole.fsdp);
      CHECK(whole.fsdp.local(model.find("h.0.qkv").value_or(sl::TensorId{})).range(0, 2) ==
            sl::Range{40, 50});
      // The two halves of a matrix differ.
      CHECK(expected.at("embedding")[0] != expected.at("embedding")[318]);
      MeshEngine<> engine{mesh_of(world, 2), options, model};
      check_held(world, engine.fsdp, expected);
    });
  }
}

/// Fills the gradient of a model's first tensor, of which each rank has 70 elements.
void give_to_first(sl::FullySharded<ExactFp32, Place>& fsdp, float gradient) {
  Group const& world = fsdp.group();
  fsdp.backward(fsdp.root(), world.stream(), [&](auto /*weights*/, auto gradients) {
    upload(world, gradients[sl::TensorId{0}].data(), std::vector<float>(70, gradient));
    world.synchronize(world.stream());
  });
}

void give(sl::FullySharded<ExactFp32, Place>& fsdp, float gradient,
          sl::MicroBatch const& batch = {}) {
  fsdp.begin_backward_pass(batch, fsdp.group().stream());
  give_to_first(fsdp, gradient);
}

TEST_CASE("replicas stay equal where the engine's rounding varies, and more than that is refused") {
  sl::Model<> model;
  model.place(model.add("norm", {70}, sl::init::Ones{}), sl::Replicated{"tensor"});
  on_ranks(4, [&](Group& world) {
    Mesh const mesh = mesh_of(world, 2);
    auto const place = static_cast<float>(mesh.coordinate("tensor"));
    bool const is_last = world.rank() == 3;
    sl::FullySharded<ExactFp32, Place> fsdp{mesh, model, sl::wrap::None{}};
    sl::AdamW adamw{fsdp, {.lr = 0.1, .eps = 1}};
    auto const step = [&] { return sl::step(adamw, sl::Clip<sl::L2>{1e9}, world.stream()).read(); };
    auto const check_refused = [&](std::initializer_list<std::string_view> words) {
      check_throws<sl::UsageError>(step, words);
      sl::discard(adamw, world.stream());
    };
    give(fsdp, 0);
    step();  // zeros show nothing
    give(fsdp, is_last ? 2 : 1);
    check_refused({"'norm'", "'tensor'", "PartialGradient"});
    give(fsdp, 1, {.weight = is_last ? 2.0F : 1.0F});
    check_refused({"weights that add up to 2 and 3"});
    auto const loss = upload(world, std::vector{1 + place});
    give(fsdp, 1, {.loss = loss.data()});
    check_refused({"losses that add up to 2 and 4"});

    for (int i = 0; i < 10; ++i) {
      give(fsdp, 1 + place * 1e-4F);
      CHECK(step().total_weight == 2);
    }
    for_each_held(world, fsdp, [&](auto const&, std::size_t, float value) {
      auto const both = mesh.along("tensor").host().all_gather("a weight", value);
      CHECK((both[0] == both[1] && value < 0.9F));
    });
  });
}

TEST_CASE("a missing PartialGradient is found when its tensor first has a gradient") {
  sl::Model<> model;
  model.place(model.add("late", {70}, sl::init::Ones{}), sl::Replicated{"tensor"});
  sl::TensorId const other = model.add("other", {1}, sl::init::Ones{});
  once_on_ranks(2, [&](Group& world) {
    for (bool const is_frozen : {false, true}) {
      sl::FullySharded<ExactFp32, Place> fsdp{mesh_of(world, 2), model, sl::wrap::None{}};
      sl::AdamW adamw{fsdp, {}};
      auto const step = [&](float late) {
        auto const gradients = fsdp.acquire_gradients(fsdp.root(), world.stream());
        upload(world, gradients[other].data(), {1.0F});
        give_to_first(fsdp, late);
        fsdp.finish_backward(fsdp.root(), world.stream());
        static_cast<void>(sl::step(adamw, sl::Clip<sl::L2>{1}, world.stream()).read());
      };
      if (is_frozen) fsdp.set_frozen([](auto const& tensor) { return tensor.name == "late"; });
      for (int i = 0; i < (is_frozen ? 5 : 1); ++i) step(0);
      fsdp.set_frozen({});
      check_throws<sl::UsageError>([&] { step(static_cast<float>(world.rank())); }, {"'late'"});
    }
  });
}

TEST_CASE("ranks that come to weigh one micro-batch differently do not step") {
  sl::Model<> model;
  model.place(model.add("split", {140}, sl::init::Ones{}), sl::Split{"tensor", 0});
  auto const run = [&](Group& world) {
    sl::FullySharded<ExactFp32, Place> fsdp{mesh_of(world, 2), model, sl::wrap::None{}};
    sl::AdamW adamw{fsdp, {}};
    for (int const weight : {1, 1 + world.rank()}) {
      give(fsdp, 1, {.weight = static_cast<float>(weight)});
      CHECK(sl::step(adamw, sl::Clip<sl::L2>{1}, world.stream()).read().total_weight == 1);
    }
  };
  check_throws<sl::MismatchError>(
      [&] { once_on_ranks(2, run); },
      {Place::memory == sl::Memory::host ? "the weights of shared micro-batches"
                                         : "applied nothing"});
}

TEST_CASE("replicas start equal even if a reader answers each rank otherwise") {
  once_on_ranks(4, [&](Group& world) {
    sl::RangeReader const reader = [&](auto const&, sl::Range, std::span<float> values) {
      std::ranges::fill(values, static_cast<float>(world.rank()));
    };
    sl::Model<> model;
    model.place(model.add("norm", {70}, sl::init::Ones{}), sl::PartialGradient{"tensor"});
    sl::FullySharded<ExactFp32, Place> fsdp{
        mesh_of(world, 2),
        model,
        sl::wrap::None{},
        {.strategy = Strategy::no_shard, .initial_values = reader}};
    check_held(world, fsdp, {{"norm", std::vector<float>(70, 0)}});
  });
}

TEST_CASE("a mesh or a layout that cannot work is refused on every rank") {
  once_on_ranks(3, [&](Group& world) {
    auto const check_refused = [&](std::vector<sl::MeshAxis> const& axes,
                                   sl::ShardingOptions const& options,
                                   std::initializer_list<std::string_view> words) {
      check_throws<sl::UsageError>([&] { MeshEngine<>{{world, axes}, options}; }, words);
    };
    check_refused({{"tensor", 3}}, {}, {"'h.0.qkv'", "'tensor'", "2 groups"});
    check_refused({{"data", 3}}, {}, {"'embedding'", "'tensor'", "no such axis"});
    check_throws<sl::UsageError>([&] { MeshEngine<>{{mesh_of(world, 3).along("data"), {}}}; },
                                 {"no such axis"});
    check_refused({{"a", 3}, {"b", 1}, {"tensor", 1}}, {.data_axes = {"b", "a"}}, {"'a'", "order"});
    check_refused({{"dp", 3}, {"tensor", 1}}, {}, {"'dp'", "data_axes"});
    check_refused({{"data", 3}, {"tensor", 1}}, {.data_axes = {"dp"}}, {"no axis 'dp'"});
    check_refused({{"data", 3}, {"tensor", 1}}, {.data_axes = {"data", "tensor"}},
                  {"'embedding'", "it is a data axis"});
  });
}

}  // namespace mesh_test
