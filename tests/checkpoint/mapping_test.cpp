#include <shardlib/checkpoint/export.hpp>
#include <shardlib/checkpoint/holdings_of.hpp>
#include <shardlib/checkpoint/load.hpp>
#include <shardlib/checkpoint/save.hpp>
#include <shardlib/checkpoint/state_dict.hpp>
#include <shardlib/tensor/transfer.hpp>

#include "checkpoint/fixtures.hpp"
#include "support/layouts.hpp"
#include "support/toy_engine.hpp"

namespace test::mapping {
namespace {

using Rules = std::function<void(sl::Listing&)>;

TEST_CASE_FIXTURE(ScratchFolder, "a rule that does not fit is refused on every rank") {
  once_on_ranks(2, [&](Group& world) {
    ToyEngine<ExactBf16> engine{world, {}, toy_model(3)};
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

TEST_CASE("tied layers stay tied through a join, and cannot be stacked") {
  once_on_ranks(1, [](Group& world) {
    sl::Model model;
    model.tie("h.1.q", model.add("h.0.q", {2, 3}, sl::init::Ones{}));
    model.tie("h.1.k", model.add("h.0.k", {1, 3}, sl::init::Ones{}));
    sl::FullySharded<ExactBf16, Place> fsdp{world, model, sl::wrap::None{}};
    sl::Listing all = sl::State{fsdp}.list({world});
    all.join({"h.{i}.q", "h.{i}.k"}, 0, "h.{i}.qk");
    CHECK(all.tensors.size() == 1);
    CHECK(all.tensors[0].names == std::vector<std::string>{"h.0.qk", "h.1.qk"});
    check_throws<sl::UsageError>([&] { all.stack("h.{i}.qk", 0, "qk"); }, {"tied"});
  });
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
