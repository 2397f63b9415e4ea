#include <shardlib/tensor/layout_check.hpp>

#include "support/checks.hpp"

namespace {

template <class Spec>
std::string layout_of(Spec const& spec, sl::Shape const& shape, int ranks) {
  return sl::detail::describe_tiling("t", shape, sl::detail::all_shards(spec, shape, ranks));
}

TEST_CASE("placements are read from text") {
  std::vector<std::string> const workers{"trainer", "server"};
  auto const read = [&](char const* text) {
    return to_string(sl::ShardPlacement::parse(text, workers));
  };
  CHECK(read("rank:12/cuda:3") == "rank:12/cuda:3");
  CHECK(read("rank:0/cuda") == "rank:0/cuda");
  CHECK(read("rank:2") == "rank:2/cpu");
  CHECK(read("server") == "rank:1/cpu");
  CHECK(read("trainer/cuda:1") == "rank:0/cuda:1");
  CHECK(read("cuda:1") == "cuda:1");
  CHECK(read("cpu") == "cpu");
  auto const refuses = [&](char const* text, std::string_view part) {
    test::check_throws<sl::UsageError>([&] { read(text); }, {text, part});
  };
  refuses("rank:0/cuda:0/cpu", "more than one");
  refuses("/cpu", "no owner");
  refuses("", "no owner");
  refuses("nobody/cpu", "unknown worker");
  for (char const* text : {"rank:/cpu", "rank:-1", "rank:1x", "node:0/cpu", "rank:99999999999"}) {
    refuses(text, "':'");
  }
  for (char const* text : {"rank:0/", "rank:0/gpu", "rank:0/cuda:", "rank:0/cuda:-1"}) {
    refuses(text, "unknown device");
  }
}

TEST_CASE("chunks follow torch.chunk, and an empty one stays in bounds") {
  CHECK(layout_of(sl::ChunkSpec{}, {5}, 4) ==
        "[2] at [0] on rank:0\n[2] at [2] on rank:1\n[1] at [4] on rank:2\n[0] at [5] on rank:3\n");
  CHECK(layout_of(sl::ChunkSpec{-1, {1, "rank:0/cpu", 1, 1}}, {10}, 3) ==
        "[3] at [3] on rank:0\n[3] at [0] on rank:1\n[3] at [6] on rank:1\n[1] at [9] on rank:1\n");
  sl::Shape const huge{65536, 32769};
  CHECK(sl::ChunkSpec{}.boxes(huge, 1, 2)[0].global_index(huge, 0) * 4 == 4295098368);
}

TEST_CASE("a mesh cuts along several axes, or one twice") {
  CHECK(layout_of(sl::MeshSpec{{2, 2}, {0, 1}}, {5, 3}, 4) ==
        "[3, 2] at [0, 0] on rank:0\n[3, 1] at [0, 2] on rank:1\n"
        "[2, 2] at [3, 0] on rank:2\n[2, 1] at [3, 2] on rank:3\n");
  CHECK(layout_of(sl::MeshSpec{{2, 2}, {0, 0}}, {5}, 4) ==
        "[2] at [0] on rank:0\n[1] at [2] on rank:1\n[1] at [3] on rank:2\n[1] at [4] on rank:3\n");
  CHECK(layout_of(sl::MeshSpec{{1, 2}, {0, sl::MeshSpec::replicate}}, {5}, 2) ==
        "[5] at [0] on rank:0\n[5] at [0] on rank:1, a replica\n");
}

TEST_CASE("an enumerable spec is checked when it is made") {
  auto const refuses = [](std::vector<sl::ShardMetadata> const& shards, std::string_view part) {
    test::check_throws<sl::ShapeError>([&] { sl::EnumerableSpec{shards}; }, {part});
  };
  refuses({}, "no shard");
  refuses({{{{0}, {2, 2}}, 0}}, "1 sizes");
  refuses({{{{0}, {2}}, 0}, {{{2, 0}, {2, 2}}, 1}}, "1 sizes");
  refuses({{{{0, 0}, {2, 9}}, 0}, {{{5, 5}, {1, 1}}, 0}, {{{1, 8}, {2, 2}}, 1}}, "overlap");
  refuses({{{{INT64_MAX}, {2}}, 0}}, "2^59");
  // Boxes that only touch, and empty ones, overlap nothing.
  sl::EnumerableSpec unplaced{{{{0}, {2}}, 0}};
  unplaced.placements.clear();
  test::check_throws<sl::UsageError>([&] { static_cast<void>(unplaced.boxes({2}, 0, 1)); },
                                     {"1 shards has 0 placements"});
  sl::EnumerableSpec const sound{{{{0}, {2}}, 1}, {{{2}, {2}}, "rank:0"}, {{{1}, {0}}, 1}};
  CHECK(sound.boxes({4}, 1, 2).size() == 2);
}

}  // namespace
