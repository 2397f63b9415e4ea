#include <shardlib/checkpoint/background.hpp>
#include <shardlib/checkpoint/block_scaled.hpp>
#include <shardlib/checkpoint/export.hpp>
#include <shardlib/checkpoint/holdings_of.hpp>
#include <shardlib/checkpoint/load.hpp>
#include <shardlib/checkpoint/save.hpp>
#include <shardlib/checkpoint/state_dict.hpp>
#include <shardlib/optim/adamw.hpp>
#include <shardlib/tensor/transfer.hpp>

#include "checkpoint/fixtures.hpp"
#include "support/staged_engine.hpp"

namespace checkpoint_mesh_test {

using namespace test;

/// Beside the engine's tensors, it has two that are fused along their second and third dimensions.
sl::Model<> model_with(Index kv_heads) {
  sl::Model<> model = mesh_model(kv_heads);
  for (int const dim : {1, 2}) {
    model.place(model.add(sl::detail::concat("stack.", dim), {5, 11, 11}, sl::init::Normal{0, 1}),
                sl::Split{"tensor", dim, {7, 1, 3}});
  }
  return model;
}

struct Run {
  Run(Group const& group, int tensor, Index kv_heads = 2)
      : world{group},
        engine{mesh_of(group, tensor), {}, model_with(kv_heads)},
        adamw{engine.fsdp, {.lr = 0.1}} {}

  void step() {
    engine.passes(3);
    sl::step(adamw, sl::NoClip{}, engine.stream);
  }

  sl::State state() { return {engine.fsdp, adamw}; }

  void check(Wholes const& expected) {
    check_held(world, engine.fsdp, expected);
    check_held(world, adamw, expected);
  }

  Group world;
  MeshEngine<ExactBf16> engine;
  sl::AdamW<Place> adamw;
};

/// Collective. What one rank has after some steps.
Wholes after(Group const& world, int steps, Index kv_heads = 2) {
  Run run{alone_in(world).world(), 1, kv_heads};
  for (int step = 0; step < steps; ++step) run.step();
  Wholes wholes = wholes_of(run.world, run.engine.fsdp);
  wholes.merge(wholes_of(run.world, run.adamw));
  return wholes;
}

std::vector<float> stored(fs::path const& folder, std::string const& name) {
  sl::TensorFiles const files{folder};
  std::vector<float> values(static_cast<std::size_t>(files.at(name).shape.numel()));
  files.read(name, {0, std::ssize(values)}, std::span{values});
  return values;
}

TEST_CASE_FIXTURE(ScratchFolder, "a run that is saved on a mesh goes on alike on any other") {
  once_on_ranks(4, [&](Group& world) {
    Run run{world, 2};
    run.engine.fsdp.set_frozen({});
    run.step();
    sl::save(world, path() / "sharded", run.state());
    sl::save(world, path() / "full", sl::FullView{run.state()});
    sl::save(world, path() / "narrow", sl::cast_to(sl::DType::bfloat16, run.state()));
    sl::BackgroundSaver saver{world};
    saver.save(path() / "background", run.state());
    saver.wait();
    // Each row of a segment is a shard, but only the two ends of a slice make more pieces.
    for (sl::HeldTensor const& tensor : sl::Holdings{run.engine.fsdp, run.adamw}.tensors)
      CHECK(tensor.pieces.size() <= (tensor.shape.ndim() == 3 ? 9 : 5));
    Wholes const saved = after(world, 1);
    for (auto const& [name, values] : saved) CHECK(stored(path() / "sharded", name) == values);
    CHECK(stored(path() / "narrow", "stack.2").back() ==
          float{sl::bf16{saved.at("stack.2").back()}});
  });
  for (auto const& [ranks, tensor, folder] :
       {std::tuple{1, 1, "sharded"}, {4, 4, "sharded"}, {3, 1, "background"}, {2, 2, "full"}}) {
    once_on_ranks(ranks, [&](Group& world) {
      Run run{world, tensor};
      sl::load(world, path() / folder, run.state());
      run.check(after(world, 1));
      run.step();
      run.check(after(world, 2));
    });
  }
}

TEST_CASE_FIXTURE(ScratchFolder, "with grains, a run changes its mesh and keeps its bits") {
  struct Leg {
    Leg(Group const& world, Degrees const& degrees)
        : engine{mesh_with(world, degrees), staged_model(2, 4)}, adamw{engine.fsdp, {.lr = 0.1}} {}
    void step() {
      engine.passes();
      sl::step(adamw, sl::Clip<sl::L2>{1}, engine.stream);
    }
    sl::State state() { return {engine.fsdp, adamw}; }

    StagedEngine engine;
    sl::AdamW<Place> adamw;
  };
  once_on_ranks(4, [&](Group& world) {
    Leg unbroken{alone_in(world).world(), {1, 1, 1, 1}};
    for (int step = 0; Degrees const& degrees : {Degrees{2, 1, 2, 1}, {1, 1, 1, 4}, {2, 2, 1, 1}}) {
      Leg leg{world, degrees};
      if (step > 0) sl::load(world, path() / std::to_string(step), leg.state());
      leg.step();
      unbroken.step();
      sl::save(world, path() / std::to_string(++step), leg.state());
      fs::path const local = path() / ("local" + std::to_string(step));
      sl::save(world, local, sl::LocalView{leg.state()});
      Leg again{world, degrees};
      sl::load(world, local, sl::LocalView{again.state()});
      Group const& alone = unbroken.engine.fsdp.group();
      check_held(world, again.engine.fsdp, wholes_of(alone, unbroken.engine.fsdp));
      check_held(world, again.adamw, wholes_of(alone, unbroken.adamw));
    }
  });
}

TEST_CASE_FIXTURE(ScratchFolder, "a local checkpoint needs the same model axes") {
  once_on_ranks(4, [&](Group& world) {
    Run run{world, 2};
    run.step();
    sl::save(world, path() / "local", sl::LocalView{run.state()});
    for (int const tensor : {1, 4}) {
      Run other{world, tensor};
      check_throws<sl::FileError>(
          [&] { sl::load(world, path() / "local", sl::LocalView{other.state()}); },
          {"other model axes", "ShardedView"});
    }
  });
  once_on_ranks(2, [&](Group& world) {
    Run run{world, 2};
    sl::load(world, path() / "local", sl::LocalView{run.state()});
    run.check(after(world, 1));
  });
}

TEST_CASE("state dicts and transfers take a run from one mesh to another") {
  once_on_ranks(4, [&](Group& world) {
    Wholes const expected = after(world, 1);
    Run run{world, 2};
    run.step();
    for (sl::ViewKind const kind :
         {sl::ViewKind::sharded, sl::ViewKind::full, sl::ViewKind::local}) {
      Run other{world, kind == sl::ViewKind::local ? 2 : 4};
      sl::StateDict const dict = sl::state_dict(world, sl::in_view({kind}, run.state()));
      sl::load_state_dict(world, dict, sl::in_view({kind}, other.state()));
      other.check(expected);
      if (kind == sl::ViewKind::local) CHECK(dict.tensors.at("h.0.flat_param").box.has_value());
    }
    Run other{world, 4};
    sl::Transfer{world, {run.engine.fsdp, run.adamw}, sl::holdings_of(world, other.state())}.run(
        world.stream());
    other.check(expected);
  });
}

/// Stores both kinds of qkv as separate q, k and v, with their outputs in rows.
sl::State unfused(sl::State state) {
  return sl::mapped(std::move(state), [](sl::Listing& listing) {
    listing.transpose("*.qkv_by_column", 0, 1);
    listing.split("h.{n}.qkv{kind}", 0, {{"h.{n}.q{kind}", 15}, "h.{n}.k{kind}", "h.{n}.v{kind}"});
  });
}

TEST_CASE_FIXTURE(ScratchFolder, "every tensor degree exports one rank's files, and loads them") {
  for (auto const& [ranks, tensor] : {std::pair{1, 1}, {4, 2}, {3, 3}, {4, 4}}) {
    fs::path const folder = path() / std::to_string(tensor);
    once_on_ranks(ranks, [&](Group& world) {
      auto const scaled = [](Run& run) {
        return sl::block_scaled(unfused(run.engine.fsdp), {}, {4, 8});
      };
      Wholes const expected = after(world, 1, 1);
      Run run{world, tensor, 1};
      run.step();
      sl::export_weights(world, folder / "plain", unfused(run.engine.fsdp));
      sl::export_weights(world, folder / "scaled", scaled(run));
      sl::save(world, path() / "run", unfused(run.state()));
      Run other{world, tensor == 2 ? 4 : ranks == 4 ? 2 : 1, 1};
      sl::load(world, path() / "run", unfused(other.state()));
      other.check(expected);
      sl::load(world, folder / "scaled", scaled(run));
      sl::export_weights(world, folder / "dequantized", run.engine.fsdp);
      sl::load(world, folder / "plain", unfused(run.engine.fsdp));
      run.check(expected);
      std::vector<float> const& qkv = expected.at("h.1.qkv");
      CHECK(stored(folder / "plain", "h.1.k") == std::vector(&qkv[15 * 13], &qkv[20 * 13]));
      CHECK(stored(path() / "run", "h.1.v_by_column.exp_avg")[2] ==
            expected.at("h.1.qkv_by_column.exp_avg")[2 * 25 + 20]);
    });
    CHECK(snapshot(folder) == snapshot(path() / "1"));
    CHECK(sl::TensorFiles{folder / "plain"}.at("embedding").shape == sl::Shape{211, 3});
  }
}

}  // namespace checkpoint_mesh_test
