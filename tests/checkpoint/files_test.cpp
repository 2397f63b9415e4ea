#include <shardlib/checkpoint/disk/shard_writer.hpp>
#include <shardlib/checkpoint/format/manifest.hpp>
#include <shardlib/checkpoint/format/safetensors_writer.hpp>
#include <shardlib/checkpoint/format/shard_file.hpp>
#include <shardlib/checkpoint/tensor_files.hpp>
#include <shardlib/core/box_geometry.hpp>
#include <shardlib/core/json_limits.hpp>
#include <shardlib/tensor/cast.hpp>

#include <sys/stat.h>

#include <cmath>
#include <numeric>
#include <optional>
#include <random>

#include "checkpoint/fixtures.hpp"
#include "support/checks.hpp"

namespace test {
namespace {

using sl::DType;
using sl::detail::File;

template <class T>
std::vector<T> read_all(sl::TensorFiles const& files, std::string_view name) {
  std::vector<T> values(files.at(name).shape.numel());
  files.read(name, {0, std::ssize(values)}, std::span{values});
  return values;
}

void check_refused(fs::path const& path, std::initializer_list<std::string_view> parts) {
  check_throws<sl::FileError>([&] { sl::TensorFiles const files{path}; }, parts);
}

/// A folder, and short ways to try one file in it.
struct Files : ScratchFolder {
  [[nodiscard]] sl::TensorFiles open(std::string const& content) const {
    return sl::TensorFiles{put(path() / weights_file, content)};
  }
  void refuses(std::string const& content, std::initializer_list<std::string_view> parts) const {
    check_refused(put(path() / weights_file, content), parts);
    check_refused(path(), {weights_file});
  }
  void refuses_entry(std::string const& json, std::initializer_list<std::string_view> parts) const {
    refuses(safetensors('{' + json + '}', std::string(8, 'x')), parts);
  }
};

TEST_CASE_FIXTURE(Files, "misaligned tensors after a header of odd length") {
  std::string header = '{' + entry("u", "U8", "[3]", 0, 3) + ',' + entry("f", "F32", "[2]", 3, 11);
  header += header.size() % 2 == 0 ? "}" : "} ";
  auto const files = open(safetensors(header, "\1\2\3" + raw<float>({1.5F, -2})));
  CHECK(read_all<std::uint8_t>(files, "u") == std::vector<std::uint8_t>{1, 2, 3});
  CHECK(read_all<float>(files, "f") == std::vector{1.5F, -2.0F});
  CHECK(read_all<double>(files, "f") == std::vector{1.5, -2.0});
  CHECK(files.tensors()[0].name == "f");
  CHECK(files.find("g") == nullptr);
  check_throws<sl::FileError>([&] { read_all<float>(files, "g\n"); }, {"'g\\x0a'"});
  check_throws<sl::FileError>([&] { read_all<float>(files, "u"); }, {"'u'", "U8", "float32"});
}

TEST_CASE_FIXTURE(Files, "metadata may be absent, empty or null, but holds only strings") {
  CHECK(open(safetensors("{}")).tensors().empty());
  for (std::string const metadata : {"{}", "null", R"({"format":"pt"})"}) {
    CHECK(open(safetensors(R"({"__metadata__":)" + metadata + '}')).tensors().empty());
  }
  refuses(safetensors(R"({"__metadata__":{"step":1}})"), {"__metadata__", "strings"});
  refuses(safetensors(R"({"__metadata__":{},"__metadata__":{}})"), {"__metadata__ twice"});
}

TEST_CASE_FIXTURE(Files, "dtypes that the library lacks are read as their bits") {
  auto const files = open(file_with({{"a", "F8_E4M3", "[3]", "abc"},
                                     {"b", "F4", "[2,3]", "abc"},
                                     {"c", "F6_E2M3", "[4]", "abc"},
                                     scalar("d", 7)}));
  CHECK(files.at("b").format_shape == sl::Shape{2, 3});
  for (char const* const name : {"a", "b", "c"})
    CHECK(raw(read_all<std::uint8_t>(files, name)) == "abc");
  CHECK(read_all<float>(files, "d") == std::vector{7.0F});
  check_throws<sl::FileError>([&] { read_all<float>(files, "a"); }, {"'a'", "F8_E4M3"});
  refuses(file_with({{"b", "F4", "[3]", "a"}}), {"'b'", "no whole number"});
}

TEST_CASE_FIXTURE(Files, "a header that does not describe its file is refused") {
  refuses_entry(entry("a", "F32", "[4]", 0, 8), {"'a'", "F32 [4]", "16 bytes", "span 8"});
  refuses_entry(entry("a", "F32", "[2]", 8, 0), {"'a'", "span -8"});
  refuses_entry(entry("a", "F32", "[4]", 0, 16), {"'a'", "cut short"});
  refuses_entry(entry("a", "F32", "[1]", 0, 4), {"4 bytes follow"});
  refuses_entry(entry("a", "F32", "[1]", 4, 8), {"gap of 4", "'a'"});
  std::string const first = entry("a", "F32", "[1]", 0, 4) + ',';
  refuses_entry(first + entry("b", "U8", "[6]", 2, 8), {"'b' overlaps 'a'"});
  refuses_entry(first + entry("a", "F32", "[1]", 4, 8), {"'a' twice"});
  refuses_entry(entry("a\\u001b", "F33", "[2]", 0, 8), {"'a\\x1b'", "'F33'"});
  for (char const* const shape : {"[-2]", "[2.0]", "2", "[[2]]", R"({"n":2})", "null"}) {
    refuses_entry(entry("a", "F32", shape, 0, 8), {"'a'", "shape"});
  }
  refuses_entry(R"("a":{"dtype":"F32","shape":[2]})", {"'a'", "data_offsets"});
  refuses(safetensors("[]"), {"not a JSON object"});
  refuses(safetensors(std::string{"{}\0x", 4}), {"not valid JSON"});
  refuses(safetensors("{\"\xff\":1}"), {"UTF-8", "column 3"});
  refuses("", {"only 0 bytes"});
  refuses(raw<std::uint64_t>({100}) + "{}", {"cut short", "108"});
}

TEST_CASE_FIXTURE(Files, "limits are named") {
  refuses(raw<std::uint64_t>({~std::uint64_t{0}}) + "{}", {"limit", "100000000 bytes"});
  refuses_entry(R"("a":{"x":)" + std::string(100000, '['), {"limit of 32"});
  refuses_entry(std::string(sl::detail::max_json_stretch + 1, '\n'), {"limit", "8.0 MiB"});
  refuses_entry(entry("a", "F64", '[' + sl::detail::join(std::vector(65, 1)) + ']', 0, 8),
                {"'a'", "limit of 64"});
  refuses_entry(entry("a", "F32", "[1099511627776,1099511627776]", 0, 8), {"'a'", "overflows"});
  refuses_entry(entry("a", "F4", "[0,4611686018427387904]", 0, 0), {"'a'", "limit of 2^59"});
  refuses_entry(entry("a", "F32", "[2]", 0, ~std::uint64_t{0}), {"'a'", "2^63"});
  refuses_entry(entry(std::string(4097, 'n'), "F64", "[]", 0, 8), {"limit of 4096"});
  fs::resize_file(put(path() / index_file, ""), sl::detail::max_json_bytes + 1);
  check_refused(path(), {index_file, "limit"});
  put(path() / "manifest.json", R"({"format": "shardlib checkpoint", "files": {)");
  fs::resize_file(path() / "manifest.json", sl::detail::max_json_bytes + 1);
  check_refused(path(), {"manifest.json", "limit", "64.0 MiB"});
}

TEST_CASE_FIXTURE(Files, "offsets cannot take a tensor past the limits") {
  auto const refuses_at = [&](std::string const& offsets, Item const& item) {
    refuses(safetensors(R"({"__metadata__":{"DCP_SHARDING_INFO":"{\"a\":{\"saved_offsets\":)" +
                            offsets + R"(}}"},)" +
                            entry("a", item.dtype, item.shape, 0, item.data.size()) + '}',
                        item.data),
            {"'a'", "limit", "2^59"});
  };
  refuses_at("[1099511627776,1099511627776]", {"a", "U8", "[1,1]", "x"});
  refuses_at("[0,576460752303423488]", {"a", "F4", "[0,576460752303423488]", ""});
  refuses_at("[0,576460752303423000]", {"a", "F4", "[0,2]", ""});
  refuses_at("[0,0,0,0,0,0,0,0,0]", {"a", "U8", "[1]", "x"});
}

TEST_CASE("the writer refuses metadata that the reader would") {
  auto const refuses = [](sl::Values const& values, std::string_view limit) {
    check_throws<sl::FileError>([&] { sl::detail::lay_out(sl::detail::plain_header(values)); },
                                {"to be written", limit});
  };
  refuses({{std::string(4097, 'n'), ""}}, "limit of 4096");
  refuses({{"notes", std::string(sl::detail::max_json_stretch, 'x')}}, "8.0 MiB");
}

TEST_CASE_FIXTURE(Files, "a shape whose tiling mark is zero still needs its pieces") {
  sl::Shape shape = sl::Shape::origin(8);
  for (int dim = 0; dim < shape.ndim(); ++dim) {
    sl::RandomKey const edges{static_cast<std::uint64_t>(dim), "tiling"};
    auto const worth = [&](sl::Index extent) {
      return std::ldexp(1.0, std::countr_zero(edges.bits(extent) - edges.bits(0))) /
             std::sqrt(static_cast<double>(extent));
    };
    shape[dim] = 1;
    for (sl::Index extent = 2; extent < 400; ++extent)
      shape[dim] = worth(extent) > worth(shape[dim]) ? extent : shape[dim];
  }
  REQUIRE(sl::detail::tiling_mark(sl::Box::whole(shape)) == 0);
  sl::detail::Manifest manifest{.ranks = 1};
  manifest.tensors["a"] = {sl::detail::stored_as("a", shape, DType::uint8)};
  put(path() / "manifest.json", manifest_json(manifest));
  check_throws<sl::FileError>([&] { sl::TensorFiles{path()}.verify(); }, {"lack some", "'a'"});
}

TEST_CASE_FIXTURE(Files, "what is not a safetensors file gets a hint") {
  check_refused(path() / "absent", {"absent", "No such file"});
  check_refused(path(), {"no safetensors file"});
  check_refused(put(path() / "old.pt", "\x80\2\x8a\x0al\xfc\x9c\x46"), {"before PyTorch 1.6"});
  check_refused(path(), {"'old.pt'", "its own path"});
  check_refused(put(path() / "__0_0.distcp", "PK\3\4abcdefgh"), {"Give its folder"});
  check_refused(path(), {"no .metadata"});
  put(path() / ".metadata", "");
  check_refused(path(), {"shardlib::torch_files"});  // which this program does not link
  put(path() / "pytorch_model.bin", "PK\3\4abcdefgh");
  check_refused(path(), {"pytorch_model.bin", "shardlib::torch_files"});
  REQUIRE(::mkfifo((path() / "pipe").c_str(), 0600) == 0);
  check_refused(path() / "pipe", {"not a regular file"});
  refuses("version https://git-lfs.github.com/spec/v1\noid sha256:00\n", {"git lfs pull"});
}

TEST_CASE_FIXTURE(Files, "a folder needs no index") {
  put(path() / "._a.safetensors", "what macOS leaves");
  put(path() / "a.safetensors", file_with({scalar("a", 1)}));
  CHECK(sl::TensorFiles{path()}.find("a") != nullptr);
  put(path() / "b.safetensors", file_with({scalar("b", 1)}));
  CHECK(sl::TensorFiles{path()}.tensors().size() == 2);
  put(path() / weights_file, file_with({scalar("c", 1)}));
  CHECK(sl::TensorFiles{path()}.tensors().size() == 1);
  CHECK(sl::TensorFiles{path(), {.every_file = true}}.tensors().size() == 3);
  fs::remove(path() / weights_file);
  put(path() / "c.safetensors", file_with({scalar("b", 2)}));
  check_refused(path(), {"b.safetensors", "c.safetensors", "both hold"});
  fs::remove(path() / "c.safetensors");
  put(path() / "model-00001-of-00002.safetensors", file_with({scalar("d", 1)}));
  check_refused(path(), {"model-00002-of-00002.safetensors", "missing"});
}

TEST_CASE_FIXTURE(Files, "the index decides which file supplies each tensor") {
  fs::path const folder = path() / "snapshot";
  put(folder / weights_file, file_with({scalar("a", -1)}));
  put(folder / "stray.safetensors", "damaged");
  put(folder / "1.safetensors", file_with({scalar("a", 1), scalar("b", -1), scalar("c", -1)}));
  put(path() / "blobs/0f3a", file_with({scalar("b", 2)}));
  fs::create_symlink("../blobs/0f3a", folder / "2.safetensors");
  for (std::string const start : {"", "\xef\xbb\xbf\r\n"}) {
    put(folder / index_file,
        start + index_with("\"a\":\"1.safetensors\",\r\n\"b\":\"2.safetensors\""));
    sl::TensorFiles const files{folder};
    CHECK(files.tensors().size() == 2);
    CHECK(read_all<float>(files, "a")[0] == 1);
    CHECK(read_all<float>(files, "b")[0] == 2);
  }
  fs::create_directory_symlink(".", folder / "here");
  put(folder / index_file,
      index_with(R"("a":"1.safetensors","b":".//1.safetensors","c":"here/1.safetensors")"));
  CHECK(sl::TensorFiles{folder}.file_count() == 1);  // and so one header in memory
  auto const refuses_index = [&](std::string const& entries, std::string_view part) {
    put(folder / index_file, index_with(entries));
    check_refused(folder, {index_file, part});
  };
  refuses_index(R"("a":"3.safetensors")", "3.safetensors', which is missing");
  refuses_index(R"("a":"2.safetensors")", "does not hold it");
  refuses_index(R"("b":"../blobs/0f3a")", "inside the folder");
  refuses_index(R"("b":"here/../blobs/0f3a")", "inside the folder");
  refuses_index(R"("b":"here/..")", "inside the folder");
  refuses_index(R"("a":"1.safetensors"},"weight_map":{"b":"2.safetensors")", "one \"weight_map");
  refuses_index(R"("b":")" + (path() / "blobs/0f3a").string() + '"', "inside the folder");
  refuses_index(R"("a":"1.safetensors\u0000x")", "inside the folder");
  refuses_index(R"("a":3)", "no file");
  refuses_index(R"("a":"1.safetensors","a":"1.safetensors")", "twice");
  refuses_index("", "weight_map");
  refuses_index("\n,", "line 2, column 1");
}

TEST_CASE_FIXTURE(Files, "pieces with PyTorch's offsets make up whole tensors") {
  auto const put_piece = [&](int number, std::string const& dtype, int column,
                             std::string const& data) {
    std::string const offsets = R"({\"a\":{\"saved_offsets\":[0,)" + std::to_string(column) + "]}}";
    put(path() / ("shard-0000" + std::to_string(number) + "-model-00001-of-00001.safetensors"),
        safetensors(R"({"__metadata__":{"DCP_SHARDING_INFO":")" + offsets + R"("},)" +
                        entry("a", dtype, "[2,2]", 0, 4) + '}',
                    data));
  };
  put_piece(1, "F8_E5M2", 0, "abef");
  put_piece(2, "F8_E5M2", 2, "cdgh");
  sl::TensorFiles const files{path()};
  CHECK(files.at("a").shape == sl::Shape{2, 4});
  CHECK(raw(read_all<std::uint8_t>(files, "a")) == "abcdefgh");
  put_piece(2, "F8_E5M2", 3, "cdgh");
  check_refused(path(), {"lack some elements", "'a'"});
  put_piece(2, "U8", 2, "cdgh");
  check_refused(path(), {"shard-00002", "U8", "F8_E5M2"});
}

TEST_CASE_FIXTURE(Files, "more files than stay open are read, unless one is replaced") {
  for (int i = 100; i < 200; ++i) {
    put(path() / (std::to_string(i) + ".safetensors"),
        file_with({scalar(std::to_string(i), static_cast<float>(i))}));
  }
  sl::TensorFiles const files{path()};
  for (int i = 100; i < 200; ++i)
    CHECK(read_all<float>(files, std::to_string(i))[0] == static_cast<float>(i));
  fs::rename(put(path() / "new", file_with({scalar("100", 0)})), path() / "100.safetensors");
  check_throws<sl::FileError>([&] { read_all<float>(files, "100"); }, {"was replaced"});
}

TEST_CASE_FIXTURE(Files, "ranges are checked, and safe from a cut") {
  std::vector<float> values(24);
  std::iota(values.begin(), values.end(), 0.0F);
  auto const files = open(file_with({{"a", "F32", "[4,6]", raw(values)}}));
  std::vector<float> same(20);
  std::vector<sl::bf16> narrow(20);
  files.read("a", {3, 23}, std::span{same});
  files.read("a", {3, 23}, std::span{narrow});
  CHECK(std::ranges::equal(same, std::span{values}.subspan(3, 20)));
  CHECK(std::equal(same.begin(), same.end(), narrow.begin()));
  for (sl::Range const range : {sl::Range{5, 25}, {-1, 19}, {0, 19}, {20, 0}}) {
    check_throws<sl::ShapeError>([&] { files.read("a", range, std::span{same}); }, {"[4, 6]"});
  }
  fs::resize_file(files.path(), fs::file_size(files.path()) - 1);
  check_throws<sl::FileError>([&] { read_all<float>(files, "a"); }, {"cut short", "'a'"});
}

TEST_CASE_FIXTURE(Files, "a file moves more than one call's worth") {
  std::string const text = "twenty bytes of text";
  File::create(path() / "f").write(0, text.data(), text.size(), 7);
  std::string back(text.size(), ' ');
  CHECK(File::open(path() / "f").try_read(0, back.data(), back.size(), 7));
  CHECK(back == text);
}

TEST_CASE("doubles are rounded once") {
  using sl::detail::cast_element;
  // Just above a tie, which a first rounding to float would land on.
  CHECK(cast_element<sl::bf16>(1 + 0x1p-8 + 0x1p-40) == 1 + 0x1p-7F);
  CHECK(cast_element<sl::fp16>(1 + 0x1p-11 + 0x1p-40) == 1 + 0x1p-10F);
  CHECK(cast_element<sl::bf16>(1 + 0x1p-8) == 1.0F);
  CHECK(cast_element<sl::fp16>(65519.9999999) == 65504.0F);
  CHECK(cast_element<float>(0x1p-150) == 0);
  CHECK(cast_element<float>(0x1.8p-149) == 0x1p-148F);
  CHECK(std::isinf(cast_element<sl::bf16>(1e300)));
  CHECK(std::isnan(cast_element<sl::bf16>(std::nan(""))));
  std::mt19937_64 random{1};
  int wrong = 0;
  for (int i = 0; i < 100000; ++i) {
    auto const significand = static_cast<double>(static_cast<std::int64_t>(random()) >> (i % 48));
    double const value = std::ldexp(significand, static_cast<int>(random() % 360) - 230);
    auto const single = static_cast<float>(value);
    wrong += cast_element<float>(value) != single || cast_element<double>(single) != single;
  }
  CHECK(wrong == 0);
}

TEST_CASE_FIXTURE(Files, "the writer puts wide dtypes first, after a padded header") {
  using sl::detail::to_store;
  auto const layout = sl::detail::lay_out(
      {{to_store("a", {3}, DType::uint8), to_store("b\"", {}, DType::float32),
        to_store("c", {0, 8}, DType::bfloat16), to_store("d", {1}, DType::int64)},
       {{"format", "pt"}}});
  std::string header = R"({"__metadata__":{"format":"pt"},)" + entry("d", "I64", "[1]", 0, 8) +
                       ',' + entry("b\\\"", "F32", "[]", 8, 12) + ',' +
                       entry("c", "BF16", "[0,8]", 12, 12) + ',' + entry("a", "U8", "[3]", 12, 15) +
                       '}';
  header.resize((header.size() + 7) / 8 * 8, ' ');
  CHECK(layout.prefix == safetensors(header));
  CHECK(layout.file_bytes == layout.prefix.size() + 15);
  auto const files = open(layout.prefix + std::string(15, '\0'));
  CHECK(read_all<float>(files, "b\"").size() == 1);
  CHECK(files.at("c").shape == sl::Shape{0, 8});
}

TEST_CASE_FIXTURE(Files, "offsets pass 32 bits") {
  auto const layout =
      sl::detail::lay_out({{sl::detail::to_store("a", {65536, 32769}, DType::float32)}, {}});
  sl::Range const half_way{2147549184 / 2, 2147549184 / 2 + 1};
  CHECK(sl::detail::offset_of(layout.tensors[0], half_way.begin, DType::float32) ==
        layout.prefix.size() + 4295098368);
  fs::resize_file(put(path() / weights_file, layout.prefix), layout.file_bytes);  // sparse
  float value = 5;
  File::open_to_write(path() / weights_file).write(layout.prefix.size() + 4295098368, &value, 4);
  value = 0;
  sl::TensorFiles{path()}.read("a", half_way, std::span{&value, 1});
  CHECK(value == 5);
}

TEST_CASE_FIXTURE(Files, "a cut file is refused, and a mutated one is refused or readable") {
  std::string const sound = file_with({{"a", "F32", "[2,3]", std::string(24, 'a')},
                                       {"b", "BF16", "[0,8]", ""},
                                       {"c", "F16", "[]", "cc"}});
  for (std::size_t size = 0; size < sound.size(); ++size) {
    check_refused(put(path() / weights_file, sound.substr(0, size)), {weights_file});
  }
  constexpr std::string_view syntax = "0123456789-.e,:\"\\[]{} ";
  std::mt19937 random{7};
  for (int round = 0; round < 2000; ++round) {
    std::string content = sound;
    for (int change = 0; change <= round % 3; ++change) {
      char const byte =
          round % 4 == 0 ? static_cast<char>(random()) : syntax[random() % syntax.size()];
      content[random() % content.size()] = byte;
    }
    std::optional<sl::TensorFiles> files;
    try {
      files = open(content);
    } catch (sl::FileError const& error) {
      check_message(error.what(), {weights_file});
      continue;
    }
    for (auto const& tensor : files->tensors())
      CHECK_NOTHROW(read_all<double>(*files, tensor.name));
  }
}

}  // namespace
}  // namespace test
