#include <shardlib/fsdp/plan.hpp>
#include <shardlib/fsdp/prefetcher.hpp>
#include <shardlib/fsdp/shard_groups.hpp>
#include <shardlib/tensor/spec.hpp>

#include <random>
#include <string>
#include <vector>

#include "support/checks.hpp"

namespace {

using sl::Index;
using sl::detail::ShardingPlan;

std::vector<std::string> names_in(sl::FlatLayout const& layout) {
  std::vector<std::string> names;
  for (auto const& entry : layout.entries()) names.push_back(entry.info.name);
  return names;
}

sl::Model<> model_of(std::initializer_list<char const*> names) {
  sl::Model model;
  for (char const* name : names) model.add(name, {3}, sl::init::Zeros{});
  return model;
}

}  // namespace

TEST_CASE("ChunkSpec cuts as torch.chunk does, and keeps empty chunks in bounds") {
  auto const cut = [](sl::Shape const& shape, int rank, int ranks) {
    return sl::ChunkSpec{}.boxes(shape, rank, ranks).front();
  };
  CHECK(cut({10, 20}, 2, 4) == sl::Box{{6, 0}, {3, 20}});
  CHECK(cut({10, 20}, 3, 4) == sl::Box{{9, 0}, {1, 20}});
  CHECK(cut({5}, 2, 4) == sl::Box{{4}, {1}});
  CHECK(cut({5}, 3, 4) == sl::Box{{5}, {0}});
  sl::Shape const large{65536, 32769};
  CHECK(cut(large, 1, 2).global_index(large, 0) * 4 == 4'295'098'368);
}

TEST_CASE("a flat layout aligns tensors and slices to 64 elements") {
  sl::Model model;
  for (Index const size : {6, 3, 130, 1})
    model.add(std::to_string(size), {size}, sl::init::Zeros{});
  sl::FlatLayout const layout{model, {"u", {{0}, {1}, {2}, {3}}}, 2};
  CHECK(layout[{2}].range == sl::Range{128, 258});
  CHECK(layout[{3}].range == sl::Range{320, 321});
  CHECK(layout.size() == 384);
  CHECK(layout.part(layout[{2}], 0) == sl::Range{0, 64});
  CHECK(layout.part(layout[{2}], 1) == sl::Range{64, 130});
  CHECK(layout.part(layout[{3}], 0).empty());
}

TEST_CASE("in any flat layout, the parts of a tensor tile it and split no block") {
  std::mt19937 random{3};
  for (int trial = 0; trial < 300; ++trial) {
    sl::Model model;
    for (auto count = random() % 6; count > 0; --count) {
      model.add(std::to_string(count), {Index(random() % 4), Index(random() % 150)},
                sl::init::Zeros{});
    }
    int const ranks = 1 + static_cast<int>(random() % 8);
    sl::FlatLayout const layout = ShardingPlan{model, {}, {}, ranks}.units.front().trained;
    for (auto const& entry : layout.entries()) {
      Index next = 0;
      for (int rank = 0; rank < ranks; ++rank) {
        sl::Range const part = layout.part(entry, rank);
        if (part.empty()) continue;
        CHECK(part.begin == next);
        CHECK(part.begin % 64 == 0);
        CHECK((entry.range.begin + part.end - 1) / layout.slice_size() == rank);
        next = part.end;
      }
      CHECK(next == entry.info.shape.numel());
    }
  }
}

TEST_CASE("the text that local views hash keeps its form, and tells own dtypes apart") {
  auto model = model_of({"w", "a.w", "a.base"});
  model.freeze({2});
  auto const text = [&] {
    return ShardingPlan{model, sl::wrap::ByName{{"a"}}.units(model), {}, 2}.describe_units();
  };
  std::string const before = "root w 3 0\na a.w 3 0\na.frozen a.base 3 0\n";
  CHECK(text() == before);
  model.add_frozen<double>("a.x", {3, 3});
  model.add_frozen<bool>("a.y", {1});
  CHECK(text() == before + "a.typed a.x 3x3 0 float64\na.typed a.y 1 128 bool\n");
  test::check_throws<sl::UsageError>([&] { sl::FlatLayout{model, {"u", {{0}, {3}}}, 2}; },
                                     {"only one of 'w' and 'a.x'"});
}

TEST_CASE("wrapping gives a tensor to the innermost unit around all of its names") {
  auto model = model_of({"wte", "h.1.w", "h.1.mlp.w", "h.10.w", "h.10.shared", "h.1.mlp.shared"});
  model.tie("h.1.shared", {4});
  model.tie("h.1.attn.shared", {5});
  model.mark("h.1", "Block");
  model.mark("h.1.mlp", "Mlp");
  model.mark("h.10", "Block");
  ShardingPlan const plan{
      model, sl::wrap::ByKind{"Block", "Mlp"}.units(model), {.limit_all_gathers = 1}, 2};
  using Names = std::vector<std::string>;
  CHECK(names_in(plan.units[0].trained) == Names{"wte", "h.10.shared"});
  CHECK(names_in(plan.units[1].trained) == Names{"h.1.w", "h.1.mlp.shared"});
  CHECK(names_in(plan.units[2].trained) == Names{"h.1.mlp.w"});
  CHECK(names_in(plan.units[3].trained) == Names{"h.10.w"});
  CHECK(plan.gathers.buffer_of == std::vector<std::size_t>{0, 1, 2, 1});
}

TEST_CASE("wrapping by size takes children first, and then what they leave") {
  sl::Model model;
  for (auto const& [name, size] :
       {std::pair{"w", 10}, {"A.w", 20}, {"A.x.w", 120}, {"A.y.w", 50}, {"B.w", 90}}) {
    model.add(name, {size}, sl::init::Zeros{});
  }
  auto const units = [&](sl::wrap::BySize const& policy) {
    std::string text;
    for (sl::UnitSpec const& unit : policy.units(model))
      text += unit.name + std::string(unit.depth + 1, '/');
    return text;
  };
  CHECK(units({100}) == "A.x/");
  CHECK(units({60}) == "A/A.x//B/");
  CHECK(units({}).empty());
  model.add_buffer("B.mask", {1000}, sl::init::Zeros{});
  model.add("h.0.w", {60}, sl::init::Zeros{});
  model.add("h.1.w", {60}, sl::init::Zeros{});
  CHECK(units({100}) == "A.x/");
  model.mark("A", "ModuleDict");
  CHECK(units({60}) == "A.x/B/h.0/h.1/");
  CHECK(units({.min_elements = 60, .only = {"ModuleDict"}}) == "A/");
  model.mark("A", "MultiheadAttention");
  CHECK(units({61}) == "B/");
}

TEST_CASE("prefetching guesses from the nesting, and learns from the first pass") {
  auto const model = model_of({"a.w", "a.x.w", "a.y.w", "b.w"});
  ShardingPlan const plan{model, sl::wrap::ByName{{"a", "a.x", "a.y", "b"}}.units(model), {}, 2};
  CHECK(plan.order_of(sl::Pass::forward) == std::vector<std::size_t>{1, 2, 3, 4});
  CHECK(plan.order_of(sl::Pass::backward) == std::vector<std::size_t>{4, 1, 3, 2});
  sl::detail::VisitOrder order{plan, sl::Pass::forward};
  for (std::size_t const unit : {0, 3, 1, 3, 4, 2, 1, 2}) order.visit(unit);
  CHECK((order.after(0) == 3 && order.after(3) == 1 && order.after(1) == 4 && !order.after(2)));
}

TEST_CASE("hybrid sharding shares a replica among the ranks of a host") {
  using sl::detail::mesh_for;
  sl::ShardingOptions options{.strategy = sl::Strategy::hybrid_shard};
  std::vector<std::uint64_t> const dealt{9, 5, 5, 9, 7, 7};
  CHECK(mesh_for(options, 6, dealt).ranks == std::vector{0, 3, 1, 2, 4, 5});
  CHECK(mesh_for(options, 6, dealt).size("shard") == 2);
  test::check_throws<sl::UsageError>([&] { mesh_for(options, 5, std::span{dealt}.first(5)); },
                                     {"rank 4's has 1", "shard_ranks"});
  options.shard_ranks = 4;
  test::check_throws<sl::UsageError>([&] { mesh_for(options, 6, {}); }, {"does not divide the 6"});
}

TEST_CASE("a bad model or wrapping is refused by name") {
  using test::check_throws;
  auto model = model_of({"a", "b"});
  check_throws<sl::UsageError>([&] { model.add("a", {1}, sl::init::Ones{}); }, {"'a'", "tie"});
  check_throws<sl::UsageError>([&] { model.tie("b", {0}); }, {"'b'"});
  check_throws<sl::UsageError>([&] { model.tie("c", {}); }, {"not from this model"});
  check_throws<sl::UsageError>([&] { return sl::wrap::ByKind{"Block"}.units(model); },
                               {"'Block'", "mark"});
  model.mark("c", "Block");
  check_throws<sl::UsageError>([&] { return sl::wrap::ByKind{"Block"}.units(model); },
                               {"'c' matches no"});
  check_throws<sl::UsageError>([&] { ShardingPlan{model, {{"x", {{0}}}, {"y", {{0}}}}, {}, 2}; },
                               {"'a' is in both unit 'x' and unit 'y'"});
  check_throws<sl::UsageError>([&] { ShardingPlan{model, {{"x", {{0}, {0}}}}, {}, 2}; },
                               {"'a' twice"});
  check_throws<sl::UsageError>([&] { ShardingPlan{model, {}, {.limit_all_gathers = 0}, 2}; },
                               {"limit_all_gathers is 0"});
}
