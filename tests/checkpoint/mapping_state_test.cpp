// What belongs to a tensor follows it through a mapping.

#include <shardlib/checkpoint/export.hpp>
#include <shardlib/checkpoint/holdings_of.hpp>
#include <shardlib/checkpoint/load.hpp>
#include <shardlib/checkpoint/save.hpp>
#include <shardlib/checkpoint/state_dict.hpp>
#include <shardlib/optim/ema.hpp>
#include <shardlib/optim/sparse_optimizer.hpp>
#include <shardlib/tensor/transfer.hpp>
#include <shardlib/train/maybe_shard.hpp>

#include "checkpoint/fixtures.hpp"
#include "support/layouts.hpp"
#include "support/toy_engine.hpp"

namespace test::mapping_state {
namespace {

using Engine = ToyEngine<ExactBf16>;
using Rules = std::function<void(sl::Listing&)>;
using Floats = std::vector<float>;

/// The name and shape of each entry whose name holds `part`.
std::string shown(Group const& world, sl::State const& state, std::string_view part = "") {
  std::string text;
  for (sl::ListedTensor const& tensor : state.list({world}).tensors) {
    if (tensor.name().find(part) != std::string::npos)
      text += sl::detail::concat(sl::detail::join(tensor.names, "="), tensor.shape, ' ');
  }
  return text;
}

/// The whole of each float32 tensor.
std::map<std::string, Floats> floats_of(Group const& world, sl::State const& state) {
  std::map<std::string, Floats> all;
  for (auto const& [name, tensor] : sl::state_dict(world, sl::FullView{state}).tensors) {
    if (tensor.dtype == sl::DType::float32) all[name] = download(world, tensor.view<float>());
  }
  return all;
}

/// A toy engine needs a block.
sl::Model<> one_block() {
  sl::Model model;
  model.mark("block", "Block");
  model.add("block.bias", {2}, sl::init::Ones{});
  return model;
}

void every_rule(sl::Listing& all) {
  all.split("h.{i}.weight", 1, {{"h.{i}.q", 5}, "h.{i}.k", "h.{i}.v"});
  all.join({"h.0.{x}v", "h.1.{x}v"}, 0, "{x}values");
  all.stack("h.{i}.bias", 1, "biases");
  all.unstack("h.{i}.row", 0, "rows.{i}.{j}");
  all.transpose("embedding", 0, 1);
  all.pad("head", 1, 70);
  all.rename("scalar", "scalars.0");
  all.stack("scalars.{i}", 0, "vector");
}

TEST_CASE_FIXTURE(ScratchFolder, "a run resumes with the same bits through every rule") {
  for (bool const resumes : {false, true}) {
    once_on_ranks(resumes ? 2 : 3, [&](Group& world) {
      Engine engine{world, {.seed = resumes ? 1U : 0U}, toy_model(2)};
      sl::Ema ema{engine.fsdp};
      engine.fsdp.view() = {sl::ViewKind::local};
      sl::State const plain{engine.fsdp, engine.adamw, ema};
      sl::State const state = sl::mapped(plain, every_rule);
      auto const train = [&] {
        for (int step = 0; step < 2; ++step) {
          engine.step(3, world.stream());
          ema.update(world.stream());
        }
      };
      if (resumes) {
        sl::load(world, path() / "middle", state);
      } else {
        train();
        sl::save(world, path() / "middle", state);
      }
      train();
      sl::export_weights(world, path() / (resumes ? "resumed" : "straight"), plain);

      CHECK(shown(world, state, "h.1.k") ==
            "h.1.k[38, 2] adamw.updates.h.1.k[] h.1.k.exp_avg[38, 2] h.1.k.exp_avg_sq[38, 2] "
            "h.1.k.ema[38, 2] ");
      auto const held = floats_of(world, plain);
      auto const stored = floats_of(world, state);
      for (std::string const role : {"", ".exp_avg", ".exp_avg_sq", ".ema"}) {
        CHECK(stored.at("values" + role)[(31 + 3) * 2 + 1] ==
              held.at("h.1.weight" + role)[3 * 9 + 8]);
        CHECK(stored.at("biases" + role)[4 * 2 + 1] == held.at("h.1.bias" + role)[4]);
        CHECK(stored.at("embedding" + role)[2 * 70 + 66] ==
              held.at("embedding" + role)[66 * 5 + 2]);
        CHECK(stored.at("vector" + role) == held.at("scalar" + role));
      }
    });
  }
  CHECK(content_of(path() / "resumed" / weights_file) ==
        content_of(path() / "straight" / weights_file));
}

TEST_CASE("state follows its tensor under any name, and without it") {
  once_on_ranks(1, [](Group& world) {
    sl::Model model = one_block();
    model.tie("b.w", model.add("a.w", {4, 3}, sl::init::Ones{}));
    Engine engine{world, {}, model};
    auto const cut = [](std::string const& start) -> Rules {
      return [start](sl::Listing& all) {
        all.split(start + "{m}.w", 0, {start + "{m}.x", {start + "{m}.y", 1}});
      };
    };
    auto const ys = [&](sl::State const& state, Rules const& rules) {
      return shown(world, sl::mapped(state, rules), ".y");
    };
    sl::State const both{engine.fsdp, engine.adamw};
    std::string const moments = "adamw.updates.a.y[] a.y.exp_avg[1, 3] a.y.exp_avg_sq[1, 3] ";
    std::string const far = "m.adamw.updates.a.y[] m.a.y.exp_avg[1, 3] m.a.y.exp_avg_sq[1, 3] ";
    CHECK(ys(both, cut("")) == "a.y=b.y[1, 3] " + moments);
    CHECK(ys(engine.adamw, cut("")) == moments);
    CHECK(ys(sl::prefixed("m.", both), cut("m.")) == "m.a.y=m.b.y[1, 3] " + far);
    CHECK(ys(sl::prefixed("m.", engine.adamw), cut("m.")) == far);
    CHECK(ys({sl::prefixed("m.", engine.fsdp), engine.adamw}, cut("m.")) ==
          "m.a.y=m.b.y[1, 3] " + moments);
    CHECK(ys({engine.fsdp, sl::prefixed("m.", engine.adamw)}, cut("")) == "a.y=b.y[1, 3] " + far);
    auto const shorter = [](std::string const& name) { return name == "a.y" ? "z" : name; };
    CHECK(shown(world, sl::renamed(sl::mapped(engine.adamw, cut("")), shorter), "z") ==
          "adamw.updates.z[] z.exp_avg[1, 3] z.exp_avg_sq[1, 3] ");
  });
}

TEST_CASE("counts and choices that become one must be equal") {
  once_on_ranks(2, [](Group& world) {
    Engine engine{world, {}, toy_model(2)};
    sl::State const plain{engine.fsdp, engine.adamw};
    auto const freeze = [&](std::string const& ending) {
      engine.fsdp.set_frozen([&](auto const& tensor) { return tensor.name.ends_with(ending); });
    };
    sl::State const stacked =
        sl::mapped(plain, [](sl::Listing& all) { all.stack("h.{i}.bias", 0, "biases"); });
    auto const copy_stacked = [&] { static_cast<void>(sl::state_dict(world, stacked)); };
    freeze("h.0.bias");
    check_throws<sl::UsageError>(copy_stacked, {"frozen.h.0.bias", "frozen.h.1.bias", "differ"});
    engine.step(2, world.stream());
    freeze("bias");
    check_throws<sl::UsageError>(copy_stacked, {"'adamw.updates.biases'", "number of updates"});

    sl::State const cut =
        sl::mapped(plain, [](sl::Listing& all) { all.unstack("h.0.bias", 0, "b{i}"); });
    sl::StateDict const dict = sl::state_dict(world, cut);
    CHECK(dict.values.at("adamw.optional.frozen.b5") == "true");
    sl::load_state_dict(world, dict, cut);
    sl::StateDict other = dict;
    other.values["adamw.optional.frozen.b5"] = "false";
    check_throws<sl::FileError>([&] { sl::load_state_dict(world, other, cut); },
                                {"frozen.b5", "another part"});
    other = dict;
    other.tensors["adamw.updates.b3"] = dict.tensors.at("adamw.updates.h.1.bias");
    check_throws<sl::FileError>([&] { sl::load_state_dict(world, other, cut); },
                                {"'adamw.updates.b3'", "'adamw.updates.b0'", "differ"});

    // A transfer cannot compare them.
    Engine twin{world, {}, toy_model(2)};
    check_throws<sl::UsageError>(
        [&] {
          auto const stack = [](sl::Listing& all) { all.stack("h.{i}.bias", 0, "biases"); };
          sl::Transfer const refused{
              world, sl::holdings_of(world, stacked),
              sl::holdings_of(world, sl::mapped({twin.fsdp, twin.adamw}, stack))};
        },
        {"'adamw.updates.biases'", "`load_state_dict`"});
  });
}

TEST_CASE_FIXTURE(ScratchFolder, "stored counts that differ do not load into one fused tensor") {
  once_on_ranks(2, [&](Group& world) {
    sl::Model apart = one_block();
    apart.add("q", {3, 2}, sl::init::Ones{});
    apart.add("k", {1, 2}, sl::init::Ones{});
    Engine first{world, {}, apart};
    first.fsdp.set_frozen([](auto const& tensor) { return tensor.name == "q"; });
    first.step(2, world.stream());
    sl::export_weights(world, path(), {first.fsdp, first.adamw});

    sl::Model fused = one_block();
    fused.add("qk", {4, 2}, sl::init::Zeros{});
    Engine second{world, {}, fused};
    sl::State const state = sl::mapped(
        {second.fsdp, second.adamw}, [](sl::Listing& all) { all.split("qk", 0, {{"q", 3}, "k"}); });
    auto const is_choice = [](std::string const& name) {
      return name.find("frozen") != std::string::npos;
    };
    check_throws<sl::FileError>([&] { sl::load(world, path(), state, {.drop = is_choice}); },
                                {"'adamw.updates.k'", "'adamw.updates.q'", "differ"});
    CHECK(floats_of(world, second.fsdp).at("qk") == Floats(8));
  });
}

/// Each of `degree` ranks holds its share of q, then of k and of v, which have 16, 4 and 4 rows.
Rules unfused(int degree) {
  return [degree](sl::Listing& all) {
    std::vector<sl::SplitPart> parts;
    std::map<char, std::vector<std::string>> shares;
    for (int rank = 0; rank < degree; ++rank) {
      for (char const kind : {'q', 'k', 'v'}) {
        shares[kind].push_back(kind + std::to_string(rank));
        parts.emplace_back(shares[kind].back(), (kind == 'q' ? 16 : 4) / degree);
      }
    }
    all.split("qkv", 0, parts);
    for (auto const& [kind, names] : shares) all.join(names, 0, {kind});
  };
}

/// Which row of q, k and v, laid end to end, is at a held row.
Index unfused_row(Index row, int degree) {
  Index const rank = row / (24 / degree);
  Index const own = row % (24 / degree);
  if (own < 16 / degree) return rank * 16 / degree + own;
  Index const past_q = own - 16 / degree;
  return 16 + past_q / (4 / degree) * 4 + rank * 4 / degree + past_q % (4 / degree);
}

TEST_CASE_FIXTURE(ScratchFolder, "a fused qkv and its moments move between tensor degrees") {
  std::array<std::string, 3> const roles{"", ".exp_avg", ".exp_avg_sq"};
  SharedArray<float> const expected{roles.size() * 24 * 5};
  for (int const degree : {2, 1, 4}) {
    once_on_ranks(degree, [&](Group& world) {
      sl::Model model = one_block();
      model.add("qkv", {24, 5}, sl::init::Normal{});
      Engine engine{world, {.seed = static_cast<unsigned>(degree)}, model};
      sl::State const plain{engine.fsdp, engine.adamw};
      if (degree == 2) {
        engine.step(2, world.stream());
        sl::save(world, path() / "saved", sl::mapped(plain, unfused(degree)));
      } else {
        sl::load(world, path() / "saved", sl::mapped(plain, unfused(degree)));
      }
      auto const place = [&](Index i) { return unfused_row(i / 5, degree) * 5 + i % 5; };
      auto const held = floats_of(world, plain);
      for (Index i = 0; i < std::ssize(expected) && world.rank() == 0; ++i) {
        float const value = held.at("qkv" + roles[i / 120])[i % 120];
        float& other = expected[i / 120 * 120 + place(i % 120)];
        if (degree == 2) other = value;
        CHECK(value == other);
      }
      auto const rows = sl::zeros<float>(world, sl::ChunkSpec{}, {24, 5}, {.name = "qkv"});
      sl::load(world, path() / "saved", sl::mapped(rows, unfused(degree)), {.strict = false});
      for_each_value(rows, [&](Index i, float value) { CHECK(value == expected[place(i)]); });
    });
  }
}

TEST_CASE("state with one value for each row follows a table's rows, and not its columns") {
  once_on_ranks(2, [](Group& world) {
    sl::Tables const described{{.name = "users", .rows = 10, .width = 4}};
    auto parts = sl::maybe_shard(world, described, one_block(), {.planner = {.micro_batch = 1}});
    sl::SparseOptimizer sparse{parts.tables, sl::rows::RowwiseAdagrad{}};
    sl::Listing all = sl::State{parts.tables, sparse}.list({world});
    all.split("users", 0, {{"old", 7}, "new"});
    std::vector<sl::Shape> shapes;
    for (sl::ListedTensor const& tensor : all.tensors) {
      if (tensor.name().starts_with("new")) shapes.push_back(tensor.shape);
    }
    CHECK(shapes == std::vector<sl::Shape>{{3, 4}, {3}});
    check_throws<sl::ShapeError>([&] { all.trim("new", 1, 2); }, {"'new.", "no dimension 1"});
  });
}

}  // namespace
}  // namespace test::mapping_state
