#include <shardlib/checkpoint/export.hpp>
#include <shardlib/checkpoint/holdings_of.hpp>
#include <shardlib/checkpoint/load.hpp>
#include <shardlib/checkpoint/save.hpp>
#include <shardlib/checkpoint/state_dict.hpp>
#include <shardlib/optim/ema.hpp>
#include <shardlib/tensor/transfer.hpp>

#include "checkpoint/fixtures.hpp"
#include "support/layouts.hpp"
#include "support/toy_engine.hpp"

namespace test::mapping {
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
    check_throws<sl::ShapeError>(
        [&] {
          auto const stack = [](sl::Listing& all) { all.stack("h.{i}.bias", 0, "biases"); };
          sl::Transfer const refused{
              world, sl::holdings_of(world, stacked),
              sl::holdings_of(world, sl::mapped({twin.fsdp, twin.adamw}, stack))};
        },
        {"'adamw.updates.biases'"});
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

TEST_CASE_FIXTURE(ScratchFolder, "a rule that does not fit is refused on every rank") {
  once_on_ranks(2, [&](Group& world) {
    Engine engine{world, {}, toy_model(3)};
    std::vector<int> numbers(6);
    sl::State const state{engine.fsdp, sl::replicated("numbers", numbers),
                          sl::per_rank("own", numbers)};
    auto const saving = [&](Rules const& rules) {
      return [&, rules] { sl::save(world, path() / "refused", sl::mapped(state, rules)); };
    };
    using All = sl::Listing&;
    auto const misused = [&](Rules const& rules, std::initializer_list<std::string_view> parts) {
      check_throws<sl::UsageError>(saving(rules), parts);
    };
    auto const misshapen = [&](Rules const& rules, std::initializer_list<std::string_view> parts) {
      check_throws<sl::ShapeError>(saving(rules), parts);
    };
    misused([](All all) { all.trim("weight", 0, 1); }, {"'weight'", "no tensor", "'embedding"});
    misused([](All all) { all.trim("h.{i.bias", 0, 1); }, {"brace"});
    misused([](All all) { all.trim("{a}{b}", 0, 1); }, {"nothing between"});
    misused([](All all) { all.rename("h.*.bias", "b.{i}"); }, {"{i}", "'b.{i}'"});
    misused([](All all) { all.rename("h.*.bias", "b"); }, {"two entries are called 'b'"});
    misused([](All all) { all.stack("h.{i}.{x}", 0, "h"); }, {"2 captures"});
    misused([](All all) { all.join({"h.{i}.bias", "h.{i}.gain"}, 0, "{i}"); }, {"lacks", "gain"});
    misused([](All all) { all.join({"h.*.bias", "scalar"}, 0, "x"); }, {"the same place"});
    misused([](All all) { all.join({"h.0.bias", "numbers"}, 0, "x"); }, {"int32", "float32"});
    misused([](All all) { all.split("head", 0, {"a", {"b", 1}}); }, {"tied", "embedding, head"});
    misused([](All all) { all.transpose("own", 0, 1); }, {"'own'", "per rank"});
    misused([](All all) { all.transpose("head", 1, 1); }, {"both dimensions"});
    misused(
        [](All all) {
          all.rename("h.1.bias", "h.01.bias");
          all.stack("h.{i}.bias", 0, "x");
        },
        {"lacks its part number 1"});
    misshapen([](All all) { all.split("h.0.bias", 0, {{"a", 2}, {"b", 3}}); },
              {"[2, 3]", "up to 6"});
    misshapen([](All all) { all.split("h.0.bias", 0, {{"a", 1}, "b", "c"}); }, {"up to 6"});
    misshapen([](All all) { all.split("h.0.bias", 0, {{"a", -1}, {"b", 7}}); }, {"up to 6"});
    misshapen([](All all) { all.stack("h.{i}.weight", 0, "x"); }, {"38, 9]", "31, 9]"});
    misshapen([](All all) { all.stack("h.{i}.bias", 2, "x"); }, {"dimension 2"});
    misshapen([](All all) { all.transpose("h.0.*", 0, 1); }, {"'h.0.bias'", "no dimension 1"});
    misshapen([](All all) { all.trim("head", 0, 68); }, {"[67, 5]", "`pad`"});
    misshapen([](All all) { all.pad("head", 0, 66); }, {"[67, 5]", "`trim`"});
    misused([&](All all) { all.trim(world.rank() == 0 ? "head" : "tail", 0, 1); }, {"'tail'"});
    check_throws<sl::MismatchError>(saving([&](All all) {
                                      std::vector<std::string> parts{"h.0.bias", "h.1.bias"};
                                      if (world.rank() == 1) std::swap(parts[0], parts[1]);
                                      all.join(parts, 0, "x");
                                    }),
                                    {"'x'", "put at"});
    check_throws<sl::MismatchError>(saving([&](All all) {
                                      all.trim("h.0.weight", 0, 9);
                                      if (world.rank() == 1) all.transpose("h.0.weight", 0, 1);
                                    }),
                                    {"'h.0.weight'", "[1, 0]"});
    CHECK(fs::is_empty(path()));

    sl::Listing listing = state.list({world});
    CHECK_THROWS_AS(listing.unstack("*", 0, "x{i}"), sl::ShapeError);
    CHECK(listing.tensors.front().shape == sl::Shape{67, 5});
  });
}

TEST_CASE_FIXTURE(ScratchFolder, "a joined tensor spoils each part, until all of that is written") {
  once_on_ranks(1, [&](Group& world) {
    auto const a = sl::create<Index>(world, sl::ChunkSpec{}, {40, 600}, Position{}, {.name = "a"});
    auto const b = sl::create<Index>(world, sl::ChunkSpec{}, {40, 500}, Position{}, {.name = "b"});
    sl::State const state = sl::mapped({a, b}, [](sl::Listing& all) {
      all.trim("b", 1, 490);
      all.join({"a", "b"}, 1, "ab");
      all.split("ab", 1, {{"left", 300}, {"middle", 400}, "right"});
    });
    for (char const* const name : {"sound", "damaged"})
      sl::save(world, path() / name, sl::FullView{state});
    std::string bytes = content_of(path() / "damaged" / weights_file);
    bytes.back() ^= 1;
    put(path() / "damaged" / weights_file, bytes);
    auto const load_without = [&](char const* folder, std::string const& left_out) {
      sl::load(world, path() / folder, state,
               {.drop = [&](auto& name) { return name == left_out; }});
    };
    auto const use_a = [&] { static_cast<void>(sl::state_dict(world, a)); };
    auto const use_b = [&] { static_cast<void>(sl::state_dict(world, b)); };
    check_throws<sl::FileError>([&] { load_without("damaged", ""); }, {"partly loaded"});
    load_without("sound", "middle");
    check_throws<sl::UsageError>(use_a, {"failed midway"});
    check_throws<sl::UsageError>(use_b, {"failed midway"});
    load_without("sound", "left");
    check_throws<sl::UsageError>(use_a, {"failed midway"});
    use_b();
    load_without("sound", "right");
    check_holds_positions(a);
  });
}

TEST_CASE_FIXTURE(ScratchFolder,
                  "a load passes over stored padding, and a cast over frozen dtypes") {
  fs::path const file = put(path() / "in.safetensors",
                            file_with({{"w", "F32", "[2,3]", raw<float>({1, 2, 9, 3, 4, 9})},
                                       {"s", "F32", "[3]", raw<float>({0.1F, 0.2F, 9})}}));
  sl::Model model;
  model.add("w", {2, 2}, sl::init::Zeros{});
  model.add_frozen<float>("s", {2});
  once_on_ranks(2, [&](Group& world) {
    sl::FullySharded<ExactBf16, Place> fsdp{world, model, sl::wrap::None{}};
    sl::State const state = sl::mapped(sl::cast_to(sl::DType::float16, fsdp), [](sl::Listing& all) {
      all.pad("w", 1, 3);
      all.pad("s", 0, 3);
    });
    sl::load(world, file, state);
    sl::export_weights(world, path() / "out", state);
  });
  std::vector<sl::fp16> halves;
  for (float const value : {1.0F, 2.0F, 0.0F, 3.0F, 4.0F, 0.0F}) halves.emplace_back(value);
  CHECK(content_of(path() / "out" / weights_file)
            .ends_with(raw<float>({0.1F, 0.2F, 0}) + raw(halves)));
}

TEST_CASE("trainers with q, k and v apart hand them to servers that fuse, transpose and pad") {
  on_ranks(4, [](Group& world) {
    bool const trains = world.rank() % 2 == 0;
    Group const own = world.split(trains ? 0 : 1).value_or(world);
    if (trains) {
      auto const make = [&](char const* name, Index rows) {
        return sl::create<float>(own, sl::ChunkSpec{}, {rows, 7}, Position{}, {.name = name});
      };
      auto const q = make("q", 5);
      auto const k = make("k", 3);
      auto const v = make("v", 3);
      int step = 0;
      check_throws<sl::UsageError>(
          [&] { static_cast<void>(sl::holdings_of(own, {q, sl::value("step", step)})); },
          {"'step'"});
      auto const fuse = [](sl::Listing& all) { all.join({"q", "k", "v"}, 0, "qkv"); };
      sl::Transfer{world, sl::holdings_of(own, sl::mapped({q, k, v}, fuse)), {}}.run(
          world.stream());
      return own.synchronize(own.stream());
    }
    auto const qkv = sl::ones<sl::bf16>(own, sl::ChunkSpec{1}, {7, 16}, {.name = "qkv"});
    sl::State const state = sl::mapped(qkv, [](sl::Listing& all) {
      all.transpose("qkv", 0, 1);
      all.trim("qkv", 0, 11);
    });
    sl::Transfer{world, {}, sl::holdings_of(own, state)}.run(world.stream());
    for_each_value(qkv, [](Index i, sl::bf16 value) {
      Index const row = i % 16 < 5 ? i % 16 : (i % 16 - 5) % 3;
      CHECK(static_cast<float>(value) == static_cast<float>(i % 16 < 11 ? row * 7 + i / 16 : 0));
    });
  });
}

}  // namespace
}  // namespace test::mapping
