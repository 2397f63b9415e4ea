#include <shardlib/checkpoint/block_scaled.hpp>
#include <shardlib/checkpoint/export.hpp>
#include <shardlib/checkpoint/load.hpp>
#include <shardlib/checkpoint/merge.hpp>
#include <shardlib/checkpoint/save.hpp>

#include <cmath>
#include <deque>

#include "checkpoint/fixtures.hpp"
#include "support/layouts.hpp"

namespace test {
namespace {

std::string series_file(int number, int count) {
  return sl::detail::concat("model-0000", number, "-of-0000", count, ".safetensors");
}

std::vector<std::string> file_names_in(fs::path const& folder) {
  std::vector<std::string> names;
  for (auto const& file : snapshot(folder)) names.push_back(file.first);
  return names;
}

/// Tensors of positions, of 140, 60, 1000, 0, 4 and 200 bytes, in layouts that `seed` picks.
struct SixTensors {
  SixTensors(Group const& group, unsigned seed, bool filled = true) {
    RandomShapes layouts{seed};
    std::string name = "a";
    for (sl::Shape const& shape :
         std::vector<sl::Shape>{{7, 5}, {15}, {5, 10, 5}, {0, 3}, {}, {25, 2}}) {
      AnySpec const spec = random_spec(layouts, shape, group.size());
      tensors.push_back(filled ? sl::create<float>(group, spec, shape, Position{}, {.name = name})
                               : sl::zeros<float>(group, spec, shape, {.name = name}));
      state.add(tensors.back());
      ++name[0];
    }
  }

  std::deque<sl::ShardedTensor<float, AnySpec, Place>> tensors;
  sl::State state;
};

TEST_CASE_FIXTURE(ScratchFolder, "several files have the same bytes from any ranks, or a merge") {
  once_on_ranks(1, [&](Group& group) {
    int step = 7;
    sl::export_weights(group, path() / "one",
                       {SixTensors{group, 0}.state, sl::value("step", step)});
  });
  sl::merge(sl::TensorFiles{path() / "one"}, path() / "merged", {.max_file_bytes = 200});
  Snapshot const expected = snapshot(path() / "merged");
  CHECK(expected.size() == 5);
  CHECK(expected.at(index_file) == R"({
  "metadata": {
    "total_size": 1404
  },
  "weight_map": {
    "a": "model-00002-of-00004.safetensors",
    "b": "model-00002-of-00004.safetensors",
    "c": "model-00001-of-00004.safetensors",
    "d": "model-00002-of-00004.safetensors",
    "e": "model-00003-of-00004.safetensors",
    "f": "model-00004-of-00004.safetensors"
  }
}
)");
  on_each_rank_count([&](Group& group) {
    auto const seed = static_cast<unsigned>(group.size());
    int step = 7;
    sl::export_weights(group, path() / "many",
                       {SixTensors{group, seed}.state, sl::value("step", step)},
                       {.staging_bytes = seed % 2 == 0 ? 1U : 120U, .max_file_bytes = 200});
    CHECK(snapshot(path() / "many") == expected);
    step = 0;
    SixTensors const loaded{group, seed + 10, false};
    sl::load(group, path() / "many", {loaded.state, sl::value("step", step)});
    for (auto const& tensor : loaded.tensors) check_holds_positions(tensor);
    CHECK(step == 7);
  });
  sl::merge(sl::TensorFiles{path() / "many"}, path() / "merged");
  CHECK(snapshot(path() / "merged") == snapshot(path() / "one"));
}

TEST_CASE_FIXTURE(ScratchFolder, "an export leaves no file of one that had more or fewer") {
  Snapshot const others{{"notes.txt", "mine"}, {series_file(1, 9), "mine"}};
  once_on_ranks(3, [&](Group& group) {
    SixTensors const model{group, 1};
    for (auto const& [limit, count] :
         {std::pair{1404U, 1}, {200U, 4}, {200U, 4}, {1403U, 2}, {1U, 6}, {1404U, 1}}) {
      sl::export_weights(group, path(), model.state, {.max_file_bytes = limit});
      if (group.rank() != 0) continue;
      for (auto const& [name, content] : others) {
        if (count == 1) put(path() / name, content);
      }
      Snapshot left = snapshot(path());
      CHECK(left.erase(count == 1 ? weights_file : index_file) == 1);
      for (int i = 1; count > 1 && i <= count; ++i) CHECK(left.erase(series_file(i, count)) == 1);
      CHECK(left == others);
    }
  });
}

TEST_CASE_FIXTURE(ScratchFolder, "several files replace another model or a stray only if asked") {
  once_on_ranks(2, [&](Group& group) {
    SixTensors const model{group, 2};
    auto const attempt = [&](sl::State const& state, std::uint64_t limit, bool replaces = false) {
      return [&, state, limit, replaces] {
        sl::export_weights(group, path(), state,
                           {.replaces_other_model = replaces, .max_file_bytes = limit});
      };
    };
    attempt(model.state, 200)();
    if (group.rank() == 0) put(path() / series_file(2, 2), "mine");
    group.host().together("a test", [] {});
    Snapshot const before = snapshot(path());
    check_throws<sl::FileError>(attempt(model.tensors[0], 200), {"'b', which this model lacks"});
    check_throws<sl::FileError>(attempt(model.state, 1403), {series_file(2, 2), "no index names"});
    check_throws<sl::UsageError>(attempt(model.state, 0), {"max_file_bytes"});
    check_throws<sl::MismatchError>(attempt(model.state, 200 + group.rank()), {"201 bytes"});
    CHECK(snapshot(path()) == before);
    attempt({model.tensors[0], model.tensors[1]}, 100, true)();
    CHECK(file_names_in(path()) ==
          std::vector<std::string>{series_file(1, 2), series_file(2, 2), index_file});
  });
}

/// A stack of two 5 x 7 matrices in tiles of 2 x 4. Each tile has 448 times its scale, a power of
/// two, in its corner, and 1 to 8 times it elsewhere, so that FP8 holds every value.
struct Tiled {
  static SHARDLIB_HOST_DEVICE Index tile_of(Index i) {
    return i / 35 * 6 + i % 35 / 14 * 2 + i % 7 / 4;
  }
  SHARDLIB_HOST_DEVICE float operator()(sl::RandomKey /*key*/, Index i) const {
    bool const is_corner = i % 35 / 7 % 2 == 0 && i % 7 % 4 == 0;
    return static_cast<float>((is_corner ? 448 : 1 + i % 8) << tile_of(i));
  }
};

struct ScaledExport : ScratchFolder {
  static void write(Group const& group, fs::path const& folder, sl::ExportOptions const& options,
                    bool scales = true) {
    auto weight = sl::create<float>(group, sl::ChunkSpec{group.size() % 3}, {2, 5, 7}, Tiled{},
                                    {.name = "fc.weight"});
    auto bias = sl::ones<float>(group, sl::ChunkSpec{}, {5}, {.name = "fc.bias"});
    sl::State const state{weight, bias};
    auto const all = [](sl::TensorInfo const& /*tensor*/) { return true; };
    sl::export_weights(group, folder, scales ? sl::block_scaled(state, all, {2, 4}) : state,
                       options);
  }

  template <class T>
  static std::vector<T> values_of(fs::path const& folder, char const* name) {
    sl::TensorFiles const files{folder};
    std::vector<T> values(static_cast<std::size_t>(files.at(name).shape.numel()));
    files.read(name, {0, std::ssize(values)}, std::span{values});
    return values;
  }

  ScaledExport() {
    for (Index i = 0; i < 70; ++i) weights.push_back(Tiled{}({}, i));
    for (int tile = 0; tile < 12; ++tile) powers.push_back(std::ldexp(1.0F, tile));
    once_on_ranks(
        1, [&](Group& group) { write(group, fp8, {.files = config, .max_file_bytes = 80}); });
  }

  fs::path fp8 = path() / "fp8";
  sl::SideFiles config{{"config.json", R"({"dtype": "float32"})"}};
  std::vector<float> weights;
  std::vector<float> powers;
};

TEST_CASE_FIXTURE(ScaledExport, "block-scaled weights lie with their scales, whatever cuts tiles") {
  CHECK(values_of<float>(fp8 / series_file(1, 2), "fc.weight_scale_inv") == powers);
  CHECK(values_of<float>(fp8 / series_file(1, 2), "fc.weight") == weights);
  check_message(content_of(fp8 / "config.json"), {"weight_block_size", "float32"});
  on_each_rank_count([&](Group& group) {
    auto const budget = static_cast<std::size_t>(group.size() - 1) * 130;
    write(group, path() / "out", {.files = config, .staging_bytes = budget, .max_file_bytes = 80});
    CHECK(snapshot(path() / "out") == snapshot(fp8));
  });
}

TEST_CASE_FIXTURE(ScaledExport, "plain and scaled exports replace each other, with a true config") {
  Snapshot const before = snapshot(fp8);
  once_on_ranks(2, [&](Group& group) {
    auto const all = [](sl::TensorInfo const& /*tensor*/) { return true; };
    auto matrix = sl::full<float>(group, sl::ChunkSpec{}, {3, 3}, INFINITY, {.name = "m"});
    check_throws<sl::UsageError>(
        [&] {
          sl::export_weights(group, fp8, sl::block_scaled(matrix, all),
                             {.replaces_other_model = true});
        },
        {"'m'", "not finite"});
    CHECK(snapshot(fp8) == before);
    write(group, fp8, {}, false);
    CHECK(content_of(fp8 / "config.json").find("quantization") == std::string::npos);
    write(group, fp8, {.max_file_bytes = 80});
    CHECK(snapshot(fp8) == before);
    write(group, path() / "bare", {});
    CHECK(values_of<float>(path() / "bare", "fc.weight") == weights);
  });
}

TEST_CASE_FIXTURE(ScaledExport, "a merge leaves FP8 and its scales alone, or dequantises it") {
  fs::path const out = path() / "out";
  auto const dtype_of = [&](char const* name) { return sl::TensorFiles{out}.at(name).dtype; };
  sl::merge(sl::TensorFiles{fp8}, out, {.dtype = sl::DType::bfloat16, .max_file_bytes = 80});
  CHECK(content_of(out / series_file(1, 2)) == content_of(fp8 / series_file(1, 2)));
  CHECK(dtype_of("fc.bias") == sl::DType::bfloat16);

  sl::merge(sl::TensorFiles{fp8}, out, {.staging_bytes = 40, .dequantize = true});
  CHECK(dtype_of("fc.weight") == sl::DType::float32);
  CHECK(values_of<float>(out, "fc.weight") == weights);
  CHECK(sl::TensorFiles{out}.tensors().size() == 2);
  CHECK(content_of(out / "config.json").find("quantization") == std::string::npos);
  sl::merge(sl::TensorFiles{fp8}, out, {.dtype = sl::DType::float64, .dequantize = true});
  CHECK(dtype_of("fc.weight") == sl::DType::float64);
  check_message(content_of(out / "config.json"), {"float64"});
  put(fp8 / "config.json", R"({"quantization_config": {"weight_block_size": [2, 4]}})");
  sl::merge(sl::TensorFiles{fp8}, out, {.dequantize = true});
  CHECK(dtype_of("fc.weight") == sl::DType::bfloat16);
  CHECK(dtype_of("fc.bias") == sl::DType::float32);

  auto const rename = [](std::string const& name) { return name == "fc.weight" ? "w" : name; };
  sl::merge(sl::TensorFiles{fp8}, path() / "renamed", {.rename = rename});
  CHECK(values_of<float>(path() / "renamed", "w") == weights);

  sl::TensorFiles const per_tensor{
      put(path() / "other" / weights_file,
          file_with({scalar("fc.weight_scale", 0.1F), {"fc.weight", "F8_E4M3", "[1,1]", "8"}}))};
  sl::merge(per_tensor, path() / "cast", {.dtype = sl::DType::bfloat16});
  CHECK(values_of<float>(path() / "cast", "fc.weight_scale") == std::vector{0.1F});
  check_throws<sl::FileError>([&] { sl::merge(per_tensor, path() / "x", {.dequantize = true}); },
                              {"another convention"});
}

TEST_CASE_FIXTURE(ScaledExport, "codes that are held as uint8 are written as FP8, or refused") {
  Snapshot const before = snapshot(fp8);
  sl::SideFiles const files = sl::read_model_files(fp8).files;
  fs::path const out = path() / "out";
  fs::path const saved = path() / "saved";
  once_on_ranks(3, [&](Group& group) {
    auto codes = sl::zeros<std::uint8_t>(group, sl::ChunkSpec{1}, {2, 5, 7}, {.name = "fc.weight"});
    auto scales =
        sl::zeros<float>(group, sl::ChunkSpec{2}, {2, 3, 2}, {.name = "fc.weight_scale_inv"});
    auto bias = sl::zeros<float>(group, sl::ChunkSpec{}, {5}, {.name = "fc.bias"});
    sl::State const state{codes, scales, bias};
    sl::load(group, fp8, state);
    for (bool const replaces : {false, true}) {
      sl::export_weights(group, fp8, state,
                         {.replaces_other_model = replaces, .max_file_bytes = 80});
      CHECK(snapshot(fp8) == before);
    }
    sl::export_weights(group, out, sl::cast_to(sl::DType::bfloat16, state),
                       {.files = files, .max_file_bytes = 80});
    CHECK(content_of(out / series_file(1, 2)) == before.at(series_file(1, 2)));
    sl::save(group, saved, state, {.files = files});

    auto const refuses = [&](sl::State const& held, std::string const& settings,
                             char const* cause) {
      sl::SideFiles const beside{{"config.json", R"({"quantization_config": {)" + settings + "}}"}};
      check_throws<sl::UsageError>([&] { sl::export_weights(group, fp8, held, {beside}); },
                                   {"'fc.weight' is uint8", cause});
    };
    refuses(state, R"("quant_method": "fp8")", "do not fit");
    refuses(state, R"("quant_method": "fp8", "fmt": "e5m2")", "'e5m2'");
    refuses(state, R"("quant_method": "quark")", "'quark'");
    refuses({codes, bias}, R"("quant_method": "fp8")", "no scales");
    auto other = sl::ones<float>(group, sl::ChunkSpec{}, {1}, {.name = "fc.weight_scale"});
    refuses({codes, other}, R"("quant_method": "compressed-tensors")", "another convention");
  });
  CHECK(snapshot(fp8) == before);
  sl::merge(sl::TensorFiles{saved}, out, {.max_file_bytes = 80});
  CHECK(snapshot(out) == before);
  check_throws<sl::FileError>([&] { sl::merge(sl::TensorFiles{saved}, out, {.dequantize = true}); },
                              {"would remain", "dequantize the result"});
}

TEST_CASE_FIXTURE(ScaledExport, "held codes get a config, and held exponents their dtype") {
  once_on_ranks(1, [&](Group& group) {
    auto codes = sl::full<std::uint8_t>(group, sl::ChunkSpec{}, {1, 1}, 0x38, {.name = "w"});
    auto const exported = [&](auto scale, char const* config_text) {
      auto scales =
          sl::full<decltype(scale)>(group, sl::ChunkSpec{}, {1, 1}, scale, {.name = "w_scale_inv"});
      sl::export_weights(group, fp8, {codes, scales},
                         {.files = {{"config.json", config_text}}, .replaces_other_model = true});
      CHECK(values_of<float>(fp8, "w") == std::vector{4.0F});
      return std::string{sl::TensorFiles{fp8}.at("w_scale_inv").format_dtype};
    };
    CHECK(exported(4.0F, "{}") == "F32");
    check_message(content_of(fp8 / "config.json"), {"e4m3", "128"});
    std::uint8_t const four = 129;
    CHECK(exported(four, R"({"quantization_config": {"quant_method": "mxfp8"}})") == "U8");
    CHECK(exported(four, R"({"quantization_config": {"scale_fmt": "ue8m0"}})") == "F8_E8M0");
    check_throws<sl::UsageError>([&] { exported(four, "{}"); }, {"ue8m0"});
  });
}

TEST_CASE_FIXTURE(ScratchFolder, "a merge does not call a model plain while some of it is not") {
  auto const refuses = [&](std::vector<Item> const& items, std::string const& method,
                           char const* cause) {
    put(path() / "in" / weights_file, file_with(items));
    put(path() / "in/config.json",
        R"({"quantization_config": {"quant_method": ")" + method + R"("}})");
    check_throws<sl::FileError>(
        [&] { sl::merge(sl::TensorFiles{path() / "in"}, path() / "out", {.dequantize = true}); },
        {"cannot dequantize", cause});
    CHECK_FALSE(fs::exists(path() / "out"));
  };
  Item const scales{"fc.weight_scale_inv", "F32", "[1,1]", raw<float>({2})};
  refuses({scales, {"fc.weight", "U8", "[1,1]", "8"}}, "fp8", "would remain");
  refuses({{"fc.weight", "I8", "[1,1]", "8"}}, "fp8", "'fc.weight' would remain");
  refuses({scales}, "fp8", "'fc.weight_scale_inv' would remain");
  refuses({scales, scalar("fc.input_scale", 1), {"fc.weight", "F8_E4M3", "[1,1]", "8"}}, "fp8",
          "'fc.input_scale' would remain");
  refuses({{"fc.qweight", "I32", "[1]", "abcd"}}, "gptq", "'gptq'");
}

TEST_CASE_FIXTURE(ScratchFolder, "a merge renames and drops values as it does tensors") {
  int number = 7;
  once_on_ranks(1, [&](Group& group) {
    auto tensor = sl::ones<float>(group, sl::ChunkSpec{}, {1});
    sl::save(group, path() / "in",
             {tensor, sl::value("run.step", number), sl::value("run.format", number),
              sl::value("secret", number)});
  });
  sl::TensorFiles const files{path() / "in"};
  auto const rename = [](std::string const& name) -> std::optional<std::string> {
    if (name == "secret") return std::nullopt;
    return name.substr(name.find('.') + 1);
  };
  CHECK(sl::merge(files, path() / "out", {rename}) == std::vector<std::string>{"run.format"});
  CHECK(sl::TensorFiles{path() / "out"}.values() == sl::Values{{"step", "7"}});
  auto const to_one_name = [](std::string const& name) { return name.substr(0, 3); };
  check_throws<sl::UsageError>([&] { sl::merge(files, path() / "out", {to_one_name}); },
                               {"two values", "'run'"});
}

TEST_CASE_FIXTURE(ScaledExport, "nothing is written over a distributed checkpoint of PyTorch's") {
  fs::path const theirs = put(path() / "theirs/.metadata", "pickle").parent_path();
  Snapshot const before = snapshot(theirs);
  check_throws<sl::FileError>(
      [&] { sl::merge(sl::TensorFiles{fp8}, theirs, {.replaces_other_model = true}); },
      {"is a checkpoint", ".metadata"});
  once_on_ranks(2, [&](Group& group) {
    check_throws<sl::FileError>([&] { write(group, theirs, {}); }, {"is a checkpoint"});
    check_throws<sl::FileError>([&] { sl::check_export_folder(group, theirs); }, {".metadata"});
  });
  CHECK(snapshot(theirs) == before);
}

}  // namespace
}  // namespace test
