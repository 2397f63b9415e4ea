#include <shardlib/tensor/model.hpp>

#include <vector>

#include "support/checks.hpp"

namespace mesh_layout_test {

using sl::Index;
using sl::Segment;
using Ranges = std::vector<sl::Range>;

/// The rows that one of `places` holds of a fused qkv, whose heads have 8 rows.
Ranges rows_of(Index query_heads, Index kv_heads, int place, int places) {
  Index const q = 8 * query_heads;
  Index const kv = 8 * kv_heads;
  sl::Model model;
  auto const id = model.add("qkv", {q + 2 * kv, 3}, sl::init::Zeros{});
  model.place(
      id, sl::Split{"tensor", 0, {{q, 8}, Segment::repeated(kv), Segment::repeated(kv)}, kv_heads});
  sl::LocalTensor const local =
      model.local(id, {{{"data", 2}, {"tensor", places}}}, places + place);
  Ranges const rows{local.range(0, 0), local.range(0, 1), local.range(0, 2)};
  CHECK(local.shape == sl::Shape{rows[0].size() + 2 * rows[1].size(), 3});
  return rows;
}

TEST_CASE("a fused tensor is split segment by segment, in whole heads") {
  CHECK(rows_of(4, 2, 0, 2) == Ranges{{0, 16}, {32, 40}, {48, 56}});
  CHECK(rows_of(4, 2, 1, 2) == Ranges{{16, 32}, {40, 48}, {56, 64}});
  CHECK(rows_of(4, 2, 0, 1) == Ranges{{0, 32}, {32, 48}, {48, 64}});
  // Three key-value heads on two ranks, and on six.
  CHECK(rows_of(9, 3, 0, 2) == Ranges{{0, 48}, {72, 88}, {96, 112}});
  CHECK(rows_of(9, 3, 1, 2) == Ranges{{48, 72}, {88, 96}, {112, 120}});
  CHECK(rows_of(9, 3, 2, 6) == Ranges{{24, 40}, {80, 88}, {104, 112}});
  CHECK(rows_of(9, 3, 3, 6) == Ranges{{40, 48}, {80, 88}, {104, 112}});
  CHECK(rows_of(1, 1, 1, 2) == Ranges{{8, 8}, {8, 16}, {16, 24}});
}

TEST_CASE("a local tensor joins its segments row by row") {
  sl::Model model;
  auto const id = model.add("fused", {2, 7}, sl::init::Zeros{});
  model.place(id, sl::Split{"tensor", 1, {5, 2}});
  sl::LocalTensor const local = model.local(id, {{{"tensor", 2}}}, 1);
  std::vector<Index> places;
  for (Index i = 0; i < local.shape.numel(); ++i) places.push_back(local.global_index({2, 7}, i));
  CHECK(places == std::vector<Index>{3, 4, 6, 10, 11, 13});
  CHECK(sl::even_share(211, 2, 4) == sl::Range{106, 159});
  CHECK(sl::even_share(211, 3, 4) == sl::Range{159, 211});
  CHECK(sl::even_share(2, 3, 4).empty());
}

TEST_CASE("a layout that suits no mesh is refused at once, and changes nothing") {
  sl::Model model;
  auto const weight = model.add("m.weight", {6, 4}, sl::init::Zeros{});
  model.add("m.z", {6}, sl::init::Zeros{});
  model.add("mm.weight", {6}, sl::init::Zeros{});
  model.add_buffer("mean", {6}, sl::init::Zeros{});
  auto const check_refused = [&](std::string_view prefix, sl::AxisLayout const& layout,
                                 std::initializer_list<std::string_view> words) {
    test::check_throws<sl::UsageError>([&] { model.place(prefix, layout); }, words);
  };
  check_refused("m", sl::Split{"a", 1}, {"'m.z'", "'a'", "no dimension 1"});
  CHECK(model.layouts_of(weight).empty());
  check_refused("m", sl::Split{"a", 0, {4, 1}}, {"'m.weight'", "do not add up"});
  check_refused("m", sl::Split{"a", 0, {}, 4}, {"not 4 equal groups"});
  check_refused("m", sl::Split{"a", 0, {{6, 4}}}, {"blocks of 4"});
  check_refused("mean", sl::Split{"a", 0}, {"'mean'", "buffer"});
  check_refused("n", sl::Replicated{"a"}, {"no tensor under 'n'"});
  model.place("m", sl::Split{"a", 0, {2, 4}});
  CHECK(model.layouts_of({2}).empty());
  check_refused("m", sl::PartialGradient{"a"}, {"already"});
  check_refused("m", sl::Split{"b", 0}, {"'a' splits dimension 0"});
  check_refused("m.weight", sl::Split{"b", 1, {2, 2}}, {"has segments already"});
}

}  // namespace mesh_layout_test
