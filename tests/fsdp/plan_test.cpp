#include <shardlib/fsdp/plan.hpp>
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
    sl::FlatLayout const layout = ShardingPlan{model, {}, {}, ranks}.layouts.front();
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
  CHECK(names_in(plan.layouts[0]) == Names{"wte", "h.10.shared"});
  CHECK(names_in(plan.layouts[1]) == Names{"h.1.w", "h.1.mlp.shared"});
  CHECK(names_in(plan.layouts[2]) == Names{"h.1.mlp.w"});
  CHECK(names_in(plan.layouts[3]) == Names{"h.10.w"});
  CHECK(plan.gathers.buffer_of == std::vector<std::size_t>{0, 1, 2, 1});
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
  check_throws<sl::UsageError>([] { sl::parse_strategy("zero3"); }, {"'zero3'", "shard_grad_op"});
}
