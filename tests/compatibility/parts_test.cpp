// What the manual says of groups, init ops, files and tables, where no other suite checks it.

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <tuple>

#include "common.hpp"

namespace pin {
namespace {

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

TEST_CASE("a reduction algorithm of the user's") {
  on_ranks(2, [](World& world) {
    Floats const own = world.rank() == 0 ? Floats{1, 2} : Floats{10, 20};
    Floats const weights{2, 0.5};
    Floats two{11, 22};
    world.all_reduce<Relayed, float>(own, two, {.accumulate = true, .weights = weights.data()});
    CHECK(two == Floats{18, 36});
    Floats one(1);
    world.reduce_scatter<Relayed, float>(own, one, {.op = sl::ReduceOp::max});
    CHECK(one[0] == (world.rank() == 0 ? 10 : 20));
  });
}

TEST_CASE("a process that no launcher started is one rank") {
  CHECK(sl::connect().size() == 1);
  int ranks = 0;
  sl::connect({}, [&](World& world) { ranks = world.size(); });
  CHECK(ranks == 1);
}

TEST_CASE("the init ops give their values") {
  sl::RandomKey const key{1, "key"};
  CHECK(sl::init::Zeros{}(key, 4) == 0);
  CHECK(sl::init::Ones{}(key, 4) == 1);
  CHECK(sl::init::Full{.value = 3}(key, 4) == 3);
  CHECK(sl::init::Uniform{.low = 1, .high = 3}(key, 4) == about(1 + 2 * key.uniform(4)));
  CHECK(sl::init::Normal{.mean = 1, .stddev = 3}(key, 4) == about(1 + 3 * key.normal(4)));
}

std::optional<std::string> without_old(std::string const& name) {
  return name.starts_with("old.") ? name.substr(4) : name;
}

TEST_CASE("files are read, verified and merged with no ranks") {
  test::ScratchFolder const scratch;
  on_ranks(2, [&](World& world) {
    Model model;
    model.add("w", {3, 2}, Ramp{1});
    sl::FullySharded<> fsdp{world, model, sl::wrap::None{}};
    sl::Index step = 9;
    Indices own{world.rank()};
    sl::State const state{sl::prefixed("old.", sl::cast_to(sl::DType::bfloat16, fsdp)),
                          sl::value("step", step), sl::per_rank("own", own)};
    bool was_told = false;
    sl::BackgroundSaver saver{world};
    saver.save(scratch.path() / "saved", state, {.files = {{"config.json", "{}"}}},
               [&] { was_told = true; });
    saver.wait();
    CHECK(was_told == (world.rank() == 0));
  });

  sl::TensorFiles const files{scratch.path() / "saved"};
  CHECK(files.values().at("step") == "9");
  CHECK(files.path() == scratch.path() / "saved");
  CHECK(files.tensors().size() == 2);
  CHECK(files.find("w") == nullptr);
  CHECK(files.at("own").per_rank);
  CHECK(files.at("old.w").shape == sl::Shape{3, 2});
  CHECK(files.at("old.w").dtype == sl::DType::bfloat16);
  int ends = 0;
  auto const progress = [&](std::uint64_t done, std::uint64_t total) {
    ends += done == total ? 1 : 0;
  };
  files.verify_headers();
  files.verify(progress);
  CHECK(ends > 0);

  ends = 0;
  sl::merge(files, scratch.path() / "merged",
            {.rename = without_old, .dtype = sl::DType::float32, .progress = progress});
  CHECK(ends > 0);
  Floats part(2);
  sl::TensorFiles{scratch.path() / "merged/model.safetensors"}.read<float>("w", {3, 5}, part);
  CHECK(part == Floats{4, 5});
  CHECK(fs::exists(scratch.path() / "merged/config.json"));
}

/// A row rule of the user's: steps that shrink with each update.
struct Shrinking {
  static constexpr char const* name = "shrinking";
  static constexpr std::array element_state{"total"};
  using Coefficients = float;

  [[nodiscard]] static float coefficients(sl::RowRates rates) {
    return static_cast<float>(rates.lr / static_cast<double>(rates.update));
  }
  template <class Pack>
  SHARDLIB_INLINE static void advance(Pack& weight, Pack const& gradient, Pack* total,
                                      float const& rate) {
    total[0] = total[0] + (gradient * gradient).sqrt();
    weight = weight - gradient * rate;
  }
};

TEST_CASE("a row rule of the user's steps beside a dense optimizer") {
  on_ranks(2, [](World& world) {
    sl::ShardedTables<> tables = ones_and_twos(world);
    sl::SparseOptimizer sparse{tables, Shrinking{}, {.lr = 2, .only = sl::name_contains("users")}};
    sl::DenseTables dense{tables};
    sl::Sgd sgd{dense, {.lr = 1}};

    // One sample on each rank, with two users and one item.
    Names const keys{"users", "items"};
    Indices const lengths{2, 1};
    Indices const ids{world.rank(), 5, 2};
    Floats const weights{2, 1, 1};
    sl::Lookup lookup{tables};
    lookup.send_ids({.keys = keys, .lengths = lengths, .ids = ids, .weights = weights});
    lookup.look_up();
    auto const users = lookup.return_rows(world.stream())["users"];
    CHECK(Indices{users.rows, users.width, users.pitch} == Indices{1, 4, 6});
    CHECK(users[0] == users.data);
    CHECK(users[0][3] == 3);

    tables.begin_backward_pass({.weight = 3}, world.stream());
    for (float& each : lookup.gradients().pooled()) each = 1;
    lookup.backward();
    CHECK(sl::step(std::tie(sparse, sgd), sl::NoClip{}).read().total_weight == 6);
    Floats const after = whole(world, tables, "users");
    CHECK(Floats{after[0], after[8], after[20]} == Floats{-1, 1, -1});
    CHECK(whole(world, tables, "items") == Floats{2, 2, 2, 2, 1, 1});
    CHECK(whole(world, sparse, "users.total")[0] == 1);
  });
}

TEST_CASE("a row rule refuses bad settings") {
  sl::rows::Adam const never_forgetting{.beta1 = 1};
  CHECK_THROWS_AS(never_forgetting.validate(0), sl::UsageError);
  CHECK(sl::rows::Adagrad{.eps = 1}.describe() != sl::rows::Adagrad{}.describe());
}

}  // namespace
}  // namespace pin
