#include <shardlib/checkpoint/export.hpp>
#include <shardlib/checkpoint/load.hpp>
#include <shardlib/checkpoint/save.hpp>
#include <shardlib/checkpoint/state_dict.hpp>

#include <limits>
#include <numeric>

#include "checkpoint/fixtures.hpp"
#include "support/layouts.hpp"
#include "support/toy_engine.hpp"

namespace test {
namespace {

TEST_CASE_FIXTURE(ScratchFolder, "an engine's own values and arrays are saved, or refused") {
  struct Own {
    std::uint64_t seed = 0;
    double best = 0;
    float limit = 0;
    bool warm = false;
    std::string note{};
    std::vector<int> buffer{0, 0};
    std::vector<int> generator{0, 0};

    sl::State state() {
      return {sl::prefixed("own.", {sl::value("seed", seed), sl::value("best", best),
                                    sl::value("limit", limit), sl::value("warm", warm),
                                    sl::value("note", note)}),
              sl::replicated("buffer", buffer), sl::per_rank("generator", generator)};
    }
    bool operator==(Own const&) const = default;
  };
  auto const filled = [](int rank) {
    return Own{~std::uint64_t{0},
               0.1,
               -std::numeric_limits<float>::infinity(),
               true,
               "\"é\"\n",
               {5, 6},
               {2 * rank, 2 * rank + 1}};
  };
  fs::path const folder = path() / "own";
  on_ranks(2, [&](Group& world) {
    Own own = filled(world.rank());
    auto on_device = upload(world, std::vector{1.5F, 2.5F});
    auto const placed = [&] {
      return sl::replicated("placed", sl::TensorView{on_device.data(), {2, 1}}, Place::memory);
    };
    sl::save(world, folder, {own.state(), placed()});
    Own loaded;
    Place::zero(on_device.data(), on_device.bytes(), world.stream());
    sl::load(world, folder, {loaded.state(), placed()});
    CHECK(loaded == own);
    CHECK(download(world, on_device) == std::vector{1.5F, 2.5F});

    int rank = world.rank();
    std::string stray = "\xff";
    auto const saving = [&](sl::State const& state) {
      return [&, state] { sl::save(world, folder, state); };
    };
    check_throws<sl::MismatchError>(saving(sl::replicated("g", own.generator)),
                                    {"'g'", "`per_rank`"});
    check_throws<sl::MismatchError>(saving(sl::value("r", rank)), {"'r' = \"0\"", "'r' = \"1\""});
    check_throws<sl::UsageError>(saving(sl::value("s", stray)), {"'s'", "UTF-8"});
    sl::State const unequal = sl::replicated("g", own.generator);
    check_throws<sl::MismatchError>([&] { sl::export_weights(world, path(), unequal); }, {"'g'"});
    check_throws<sl::MismatchError>([&] { static_cast<void>(sl::state_dict(world, unequal)); },
                                    {"'g'"});
    sl::export_weights(world, path() / "plain", own.state());
    loaded = {};
    sl::load(world, path() / "plain", loaded.state());
    CHECK(loaded == own);
    check_throws<sl::FileError>(
        [&] { sl::load(world, folder, sl::value("own.seed", rank), {.strict = false}); },
        {"'own.seed'", "18446744073709551615", "int32"});
  });
  once_on_ranks(3, [&](Group& world) {
    Own own;
    int absent = 7;
    sl::State const state{own.state(), sl::value("absent", absent)};
    check_throws<sl::FileError>([&] { sl::load(world, folder, state); },
                                {"missing 'absent'", "unexpected 'placed'"});
    check_throws<sl::ShapeError>([&] { sl::load(world, folder, state, {.strict = false}); },
                                 {"'generator'", "on 2 ranks", "`drop`"});
    CHECK(own == Own{});
    auto const report =
        sl::load(world, folder, state,
                 {.strict = false, .drop = [](auto& name) { return name == "generator"; }});
    CHECK(report.missing == std::vector<std::string>{"absent"});
    CHECK(report.unexpected == std::vector<std::string>{"placed"});
    CHECK((own.buffer == filled(0).buffer && own.generator == Own{}.generator && absent == 7));
  });
}

TEST_CASE("state dicts show each view, and load back") {
  SharedArray<float> const expected{static_cast<std::size_t>(starts_of(toy_model()).back())};
  once_on_ranks(1, [&](Group& world) {
    ToyEngine<ExactBf16>{world, {}}.for_each_weight(
        [&](Index i, float weight) { expected[i] = weight; });
  });
  on_ranks(3, [&](Group& world) {
    ToyEngine<ExactBf16> engine{world, {}};
    auto const check_holds = [&](sl::StateDict::Tensor const& tensor, Index first, Index count) {
      CHECK(tensor.view<float>().size() == count);
      CHECK(std::ranges::equal(download(world, tensor.view<float>()),
                               expected.subspan(first, count)));
    };
    sl::StateDict const full = sl::state_dict(world, sl::FullView{engine.fsdp});
    check_holds(full.tensors.at("head"), 0, 335);
    CHECK(full.tensors.at("head").memory == Place::memory);
    CHECK(full.tensors.at("empty").shape == sl::Shape{0, 8});

    sl::StateDict const sharded = sl::state_dict(world, engine.fsdp);
    check_holds(sharded.tensors.at("embedding"), 115 * world.rank(), world.rank() == 2 ? 105 : 115);
    CHECK(sharded.tensors.at("h.0.row").box.has_value() == (world.rank() == 0));

    ToyEngine<ExactBf16> replica{world,
                                 {.strategy = sl::Strategy::no_shard}};  // has the same views
    CHECK(sl::state_dict(world, replica.fsdp).tensors.at("embedding").box ==
          sharded.tensors.at("embedding").box);

    // The root's 335 and 1 elements start at 0 and 384, and its empty tensor at 448.
    sl::StateDict const local = sl::state_dict(world, sl::LocalView{engine.fsdp});
    CHECK(local.tensors.size() == engine.fsdp.unit_count());
    CHECK(local.tensors.at("root.flat_param").box ==
          sl::Box{{192 * world.rank()}, {world.rank() == 2 ? 64 : 192}});

    sl::StateDict const first =
        sl::state_dict(world, sl::FullView({.rank0_only = true, .offload_to_host = true},
                                           sl::cast_to(sl::DType::float64, engine.fsdp)));
    CHECK(first.tensors.empty() == (world.rank() != 0));
    if (world.rank() == 0) CHECK(first.tensors.at("scalar").view<double>()[0] == 0.25);

    for (sl::StateDict const* const dict : {&full, &sharded, &local, &first}) {
      ToyEngine<ExactBf16> other{world, {.seed = 1}};
      sl::load_state_dict(world, *dict,
                          dict == &local ? sl::LocalView{other.fsdp} : sl::State{other.fsdp});
      other.for_each_weight([&](Index i, float weight) { CHECK(weight == expected[i]); });
    }
    check_throws<sl::FileError>([&] { sl::load_state_dict(world, full, engine.adamw); },
                                {"missing", "unexpected"});
    sl::StateDict untied = full;
    untied.tensors["head"] = sl::state_dict(world, sl::FullView{engine.fsdp}).tensors.at("head");
    sl::load_state_dict(world, untied, engine.fsdp);
    Place::zero(untied.tensors["head"].data.get(), 4, world.stream());
    check_throws<sl::FileError>([&] { sl::load_state_dict(world, untied, engine.fsdp); },
                                {"'embedding' and 'head'"});
    sl::StateDict lacking = sharded;
    if (world.rank() == 1) lacking.tensors.erase("embedding");
    check_throws<sl::ShapeError>([&] { sl::load_state_dict(world, lacking, engine.fsdp); },
                                 {"'embedding'"});
  });
}

TEST_CASE("a local state dict has each element once, with replicas and with empty slices") {
  sl::Model<> model = toy_model(2);
  model.mark("h.2", "Block");
  model.add("h.2.weight", {100}, sl::init::Normal{0, 1});
  model.add_buffer("mean", {10}, sl::init::Normal{0, 1});
  once_on_ranks(4, [&](Group& world) {
    for (auto const& [strategy, shard_ranks] : {std::pair{sl::Strategy::full_shard, 0},
                                                {sl::Strategy::hybrid_shard, 2},
                                                {sl::Strategy::no_shard, 0}}) {
      sl::ShardingOptions options{.strategy = strategy, .shard_ranks = shard_ranks};
      ToyEngine<ExactBf16> engine{world, options, model};
      sl::StateDict const dict = sl::state_dict(world, sl::LocalView{engine.fsdp, engine.adamw});
      for (auto const& [name, tensor] : dict.tensors) {
        auto const counts = world.host().all_gather(name, tensor.box ? tensor.box->numel() : 0);
        CHECK_MESSAGE(std::reduce(counts.begin(), counts.end()) == tensor.shape.numel(), name);
      }
      if (strategy == sl::Strategy::full_shard)  // 100 elements fill two slices of 64
        CHECK(dict.tensors.at("h.2.flat_param").box.has_value() == (world.rank() < 2));
      options.seed = 1;
      ToyEngine<ExactBf16> other{world, options, model};
      sl::load_state_dict(world, dict, sl::LocalView{other.fsdp, other.adamw});
      std::vector<float> expected(static_cast<std::size_t>(starts_of(model).back()));
      engine.for_each_weight([&](Index i, float weight) { expected[i] = weight; });
      other.for_each_weight([&](Index i, float weight) { CHECK(weight == expected[i]); });
    }
  });
}

TEST_CASE("a full scope switches several sources, and restores each even on an exception") {
  once_on_ranks(2, [](Group& world) {
    ToyEngine<ExactBf16> engine{world, {}};
    engine.fsdp.view() = {sl::ViewKind::local};
    sl::State const both{engine.fsdp, engine.adamw};
    auto const inside = [&] {
      sl::FullScope const scope{{.rank0_only = true}, engine.fsdp, engine.adamw};
      sl::StateDict const dict = sl::state_dict(world, both);
      CHECK(dict.tensors.contains("embedding.exp_avg") == (world.rank() == 0));
      CHECK(dict.tensors.contains("embedding") == (world.rank() == 0));
      CHECK(sl::state_dict(world, sl::ShardedView{engine.fsdp}).tensors.contains("embedding"));
      throw sl::UsageError("the engine's own");
    };
    check_throws<sl::UsageError>(inside, {"the engine's own"});
    CHECK(engine.adamw.view() == sl::ViewChoice{});
    CHECK(sl::state_dict(world, both).tensors.contains("root.flat_param"));
  });
}

}  // namespace
}  // namespace test
