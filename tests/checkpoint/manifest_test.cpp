#include <shardlib/checkpoint/format/manifest.hpp>
#include <shardlib/core/box_geometry.hpp>
#include <shardlib/tensor/layout_check.hpp>

#include "support/checks.hpp"
#include "support/random_shapes.hpp"

namespace test {
namespace {

using sl::detail::LayoutRule;
using sl::detail::parse_manifest;

std::string sample_manifest() {
  sl::detail::Manifest manifest{.ranks = 2, .values = {{"step", "12"}, {"note", "\"é\"\n"}}};
  manifest.files["shard"] = {1, 99, "0123456789abcdef"};
  manifest.files["config.json"] = {{}, 2, "fedcba9876543210"};
  manifest.tensors["a"] = {sl::detail::stored_as("a", {2, 3}, sl::DType::bfloat16),
                           {{0, 2}, 1, 2, 2}};
  manifest.tensors["a"].tensor.per_rank = true;
  manifest.tensors["b"] = {sl::detail::stored_as("b", {}, sl::DType::int64), {{0, 1}}};
  return manifest_json(manifest);
}

TEST_CASE("a manifest reads back, however an editor lays it out") {
  std::string const text = sample_manifest();
  CHECK(manifest_json(parse_manifest(text, "it")) == text);
  std::string edited = "\xef\xbb\xbf\r\n";
  for (char const c : text) edited += c == '\n' ? std::string{"\r\n\r\n\t"} : std::string{c};
  CHECK(manifest_json(parse_manifest(edited, "it")) == text);
}

TEST_CASE("every flipped bit of a manifest is found, and a newer version is named") {
  std::string const text = sample_manifest();
  for (std::size_t bit = 0; bit < text.size() * 8; ++bit) {
    std::string changed = text;
    changed[bit / 8] = static_cast<char>(changed[bit / 8] ^ (1 << bit % 8));
    check_throws<sl::FileError>([&] { parse_manifest(changed, "the file"); }, {"the file"});
  }
  check_throws<sl::FileError>(
      [] {
        parse_manifest(R"({"files": 3, "version": 2, "format": "shardlib checkpoint"})", "it");
      },
      {"version 2", "newer shardlib"});
  for (char const* const name : {"../x", "/x", "a/b", ""}) {
    std::string const climbing =
        manifest_json(sl::detail::Manifest{.ranks = 1, .files = {{name, {}}}});
    check_throws<sl::FileError>([&] { parse_manifest(climbing, "it"); }, {"not in its folder"});
  }
}

TEST_CASE("a manifest's limits are named, and nothing can be slipped into it") {
  auto const refuses = [](std::string_view old, std::string const& edit, std::string_view phrase) {
    std::string text = sample_manifest();
    text.replace(text.find(old), old.size(), edit);
    check_throws<sl::FileError>([&] { parse_manifest(text, "the file"); }, {"the file", phrase});
  };
  refuses("[2, 3]", "[1,1,1,1,1,1,1,1,1]", "limit of 8");
  refuses("[2, 3]", "[1099511627776, 1099511627776]", "limit of 2^59");
  refuses("[2, 3]", "[0, 576460752303423489]", "limit of 2^59");
  refuses("step", std::string(4097, 'n'), "limit of 4096");
  refuses(R"("ranks": 2)", R"("ranks": 1048577)", "limit of 2^20 ranks");
  refuses("12", std::string((1 << 20) + 1, '1'), "1.0 MiB");
  std::string values;  // few enough for one object, but not beside the files and the tensors
  for (std::size_t i = 2; i < sl::detail::max_entries; ++i)
    values += sl::detail::concat('"', i, R"(":"",)");
  refuses(R"("step")", values + R"("step")", "500000 values, files and tensors");
  refuses(R"("step")", R"("x": 1, "step")", "'values/x'");
  refuses(R"("shard":)", R"("x": null, "shard":)", "'files/x'");
  refuses(R"("b":)", R"("x": {}, "b":)", "'x' is not sound");
  refuses(R"("step")", R"("step": "11", "step")", "'values/step' is there twice");
  refuses(R"("files")", R"("values": {}, "files")", "'values' is there twice");
}

TEST_CASE("a manifest is known for ours wherever it says so, whatever it holds") {
  using sl::detail::claimed_version;
  CHECK(claimed_version(R"({"files": {bad}, "version": 3, "format": "shardlib checkpoint"})") == 3);
  CHECK(!claimed_version(R"({"files": {"format": "shardlib checkpoint"}, "version": 1})"));
}

TEST_CASE("a layout rule names just the ranks that hold a box of chunks or of flat slices") {
  RandomShapes random{5};
  for (int round = 0; round < 500; ++round) {
    sl::Shape const shape = random.shape(9);
    if (shape.ndim() == 0 || shape.numel() == 0) continue;
    int const ranks = 1 + static_cast<int>(random.below(8));
    sl::ChunkSpec const spec{static_cast<int>(random.below(shape.ndim()))};
    sl::Index const slice = 1 + random.below(shape.numel());
    sl::Index const before = random.below(slice);
    std::vector<std::pair<int, sl::Box>> boxes;
    for (int rank = 0; round % 2 == 0 && rank < ranks; ++rank) {
      if (sl::Box const box = spec.boxes(shape, rank, ranks)[0]; box.numel() > 0)
        boxes.emplace_back(rank, box);
    }
    for (int rank = 0; round % 2 == 1 && rank * slice - before < shape.numel(); ++rank) {
      auto const part = sl::detail::clamp({rank * slice - before, (rank + 1) * slice - before},
                                          {0, shape.numel()});
      for (auto const& box : sl::detail::boxes_of_part(sl::Box::whole(shape), part))
        boxes.emplace_back(rank + 3, box);
    }
    sl::detail::RuleFinder finder;
    for (auto const& [rank, box] : boxes) finder.add(shape, rank, box);
    LayoutRule const rule = finder.rule(shape);
    sl::Box const wanted = random.box_in(shape);
    for (auto const& [rank, box] : boxes) {
      CHECK(rule.ranks_of(box, shape) == sl::Range{rank, rank + 1});
      if (sl::detail::intersection(box, wanted).numel() == 0) continue;
      CHECK(rule.ranks_of(wanted, shape).begin <= rank);
      CHECK(rule.ranks_of(wanted, shape).end > rank);
    }
  }
}

}  // namespace
}  // namespace test
