#include <shardlib/checkpoint/block_scaled.hpp>
#include <shardlib/checkpoint/export.hpp>
#include <shardlib/checkpoint/format/scaled_tiles.hpp>
#include <shardlib/checkpoint/format/scaling_config.hpp>
#include <shardlib/checkpoint/load.hpp>
#include <shardlib/checkpoint/save.hpp>
#include <shardlib/checkpoint/state_dict.hpp>
#include <shardlib/fsdp/fully_sharded.hpp>
#include <shardlib/tensor/create.hpp>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "checkpoint/fixtures.hpp"
#include "support/harness.hpp"

namespace test::fp8 {
namespace {

/// E4M3 by its definition: a sign, 4 bits of exponent with a bias of 7, and 3 of fraction.
float decoded(int code) {
  int const exponent = code >> 3 & 15;
  int const fraction = code & 7;
  auto const magnitude = static_cast<float>(
      exponent == 0 ? std::ldexp(fraction, -9) : std::ldexp(8 + fraction, exponent - 10));
  return code >= 128 ? -magnitude : magnitude;
}

/// The nearest code, by a search. A tie goes to the even one.
std::uint8_t nearest_code(float value) {
  float const magnitude = std::fabs(value);
  int code = 0;
  for (int step = 64; step > 0; step /= 2) {
    if (code + step < 127 && decoded(code + step) <= magnitude) code += step;
  }
  float const middle = (decoded(code) + decoded(code + 1)) / 2;
  if (code < 126 && (magnitude > middle || (magnitude == middle && code % 2 == 1))) ++code;
  return static_cast<std::uint8_t>(std::signbit(value) ? code + 128 : code);
}

/// A stack of block-scaled matrices.
struct Quantized {
  /// Arbitrary finite codes, and scales that bf16 holds exactly.
  explicit Quantized(sl::Shape const& whole, sl::Shape const& sides = {128, 128})
      : shape{whole}, tile{sides}, grid{whole} {
    grid[last() - 1] = (shape[last() - 1] + tile[0] - 1) / tile[0];
    grid[last()] = (shape[last()] + tile[1] - 1) / tile[1];
    for (Index i = 0; i < shape.numel(); ++i)
      codes.push_back(static_cast<std::uint8_t>(i * 37 % 127 + (i % 3 == 0 ? 128 : 0)));
    for (Index i = 0; i < grid.numel(); ++i)
      scales.push_back(static_cast<float>(131 + i * 5 % 120) / 4096);
  }

  [[nodiscard]] int last() const { return shape.ndim() - 1; }

  [[nodiscard]] std::size_t tile_of(std::size_t element) const {
    Index const rows = shape[last() - 1];
    Index const row = static_cast<Index>(element) / shape[last()];
    Index const column = static_cast<Index>(element) % shape[last()];
    return static_cast<std::size_t>(
        (row / rows * grid[last() - 1] + row % rows / tile[0]) * grid[last()] + column / tile[1]);
  }

  template <class T = float>
  [[nodiscard]] std::vector<T> values() const {
    std::vector<T> all;
    for (std::size_t i = 0; i < codes.size(); ++i)
      all.push_back(T{decoded(codes[i]) * scales[tile_of(i)]});
    return all;
  }

  void quantize(std::vector<float> const& all) {
    std::ranges::fill(scales, 0.0F);
    for (std::size_t i = 0; i < all.size(); ++i)
      scales[tile_of(i)] = std::max(scales[tile_of(i)], std::fabs(all[i]));
    for (float& scale : scales) scale = scale == 0 ? 1 : scale / 448;
    for (std::size_t i = 0; i < all.size(); ++i)
      codes[i] = nearest_code(all[i] / scales[tile_of(i)]);
  }

  [[nodiscard]] Item codes_item(std::string const& name = "w") const {
    return {name, "F8_E4M3", to_string(shape), raw(codes)};
  }
  [[nodiscard]] Item scales_item(std::string const& name = "w_scale_inv") const {
    return {name, "F32", to_string(grid), raw(scales)};
  }
  [[nodiscard]] std::string file() const { return file_with({codes_item(), scales_item()}); }

  sl::Shape shape;
  sl::Shape tile;
  sl::Shape grid;
  std::vector<std::uint8_t> codes;
  std::vector<float> scales;
};

template <class T>
std::vector<T> read_whole(fs::path const& path, std::string const& name = "w") {
  sl::TensorFiles const files{path};
  std::vector<T> values(static_cast<std::size_t>(files.at(name).shape.numel()));
  files.read_box(name, sl::Box::whole(files.at(name).shape), std::span{values});
  return values;
}

/// Whether this rank's shards of a source's one tensor have these bits.
template <class T, class Source>
bool holds(Group const& group, Source& source, std::vector<T> const& whole) {
  bool is_same = true;
  for (sl::Shard const& shard : source.shards()) {
    std::vector<T> expected;
    for (Index i = shard.part.begin; i < shard.part.end; ++i)
      expected.push_back(
          whole[static_cast<std::size_t>(shard.box.global_index(shard.tensor->shape, i))]);
    is_same &=
        same_bits(download(group, static_cast<T const*>(shard.data), shard.part.size()), expected);
  }
  return is_same;
}

template <class T = float>
auto matrix(Group const& group, sl::Shape const& shape, int dim = 0,
            std::string const& name = "w") {
  return sl::zeros<T>(group, sl::ChunkSpec{dim}, shape, {.name = name});
}

std::string config_with(std::string const& members) {
  return R"({"quantization_config": {)" + members + "}}";
}

bool any_tensor(sl::TensorInfo const& /*tensor*/) { return true; }

TEST_CASE_FIXTURE(ScratchFolder, "a block-scaled matrix loads into shards that cut its tiles") {
  Quantized const stored{{130, 257}};
  put(path() / weights_file, stored.file());
  auto const exact = stored.values();
  auto const rounded = stored.values<sl::bf16>();
  on_ranks(3, [&](Group& group) {
    for (int const dim : {0, 1}) {
      auto wide = matrix(group, stored.shape, dim);
      auto narrow = matrix<sl::bf16>(group, stored.shape, dim);
      sl::load(group, path(), wide);
      sl::load(group, path(), narrow, {.staging_bytes = 10'000});
      CHECK(holds(group, wide, exact));
      CHECK(holds(group, narrow, rounded));
    }
  });
  CHECK(same_bits(read_whole<sl::fp16>(path()), stored.values<sl::fp16>()));
  CHECK(read_whole<double>(path()) == stored.values<double>());
  CHECK(read_whole<std::uint8_t>(path()) == stored.codes);
  std::vector<float> some(300);
  sl::TensorFiles{path()}.read("w", {32'800, 33'100}, std::span{some});
  CHECK(std::equal(some.begin(), some.end(), exact.begin() + 32'800));
}

TEST_CASE_FIXTURE(ScratchFolder, "stacked experts take their tile from the config") {
  Quantized stored{{3, 7, 11}, {2, 4}};
  Item scales = stored.scales_item();
  std::string config = config_with(R"("quant_method": "fp8", "weight_block_size": [2, 4])");
  auto const use_exponents = [&](char const* dtype) {
    scales = {scales.name, dtype, scales.shape, ""};
    for (std::size_t i = 0; i < stored.scales.size(); ++i) {
      scales.data += static_cast<char>(i * 6);
      stored.scales[i] = std::ldexp(1.0F, static_cast<int>(i * 6) - 127);
    }
  };
  SUBCASE("with bf16 scales") {
    scales.dtype = "BF16";
    scales.data = raw(std::vector<sl::bf16>(stored.scales.begin(), stored.scales.end()));
  }
  SUBCASE("with E8M0 scales, and the settings of a text model") {
    use_exponents("F8_E8M0");
    config = R"({"text_config": )" + config + '}';
  }
  SUBCASE("with exponents that are stored as U8") {
    use_exponents("U8");
    config = config_with(R"("quant_method": "mxfp8", "weight_block_size": [2, 4])");
  }
  put(path() / "config.json", config);
  put(path() / "1.safetensors", file_with({stored.codes_item()}));
  put(path() / "2.safetensors", file_with({scales}));
  put(path() / index_file, index_with(R"("w":"1.safetensors","w_scale_inv":"2.safetensors")"));
  CHECK(same_bits(read_whole<float>(path() / index_file), stored.values()));
  once_on_ranks(3, [&](Group& group) {
    sl::Model model;
    model.add("w", stored.shape, sl::init::Zeros{});
    sl::FullySharded<sl::MixedPrecision<sl::bf16, float>, Place> flat{
        group, model, sl::wrap::None{}, {}};
    sl::load(group, path(), flat);
    CHECK(holds(group, flat, stored.values()));
  });
}

TEST_CASE_FIXTURE(ScratchFolder, "scales follow their codes through rename and drop") {
  Quantized const stored{{4, 5}};
  put(path() / weights_file,
      file_with({stored.codes_item(), stored.scales_item(), stored.codes_item("extra"),
                 stored.scales_item("extra_scale_inv")}));
  using Names = std::vector<std::string>;
  once_on_ranks(2, [&](Group& group) {
    auto other = matrix(group, stored.shape, 0, "v");
    sl::load(group, path(), other,
             {.rename = [](std::string const& name) { return name == "w" ? "v" : name; },
              .drop = [](auto const& name) { return name == "extra" || name == "w_scale_inv"; }});
    CHECK(holds(group, other, stored.values()));

    auto plain = matrix(group, stored.shape);
    CHECK(sl::load(group, path(), plain, {.strict = false}).unexpected ==
          Names{"extra", "extra_scale_inv"});
    auto codes = matrix<std::uint8_t>(group, stored.shape);
    auto scales = matrix(group, stored.grid, 0, "w_scale_inv");
    CHECK(sl::load(group, path(), codes, {.strict = false}).unexpected ==
          Names{"extra", "extra_scale_inv", "w_scale_inv"});
    CHECK(sl::load(group, path(), {codes, scales}, {.strict = false}).unexpected.size() == 2);
    CHECK(holds(group, codes, stored.codes));
    CHECK(holds(group, scales, stored.scales));
  });
}

TEST_CASE_FIXTURE(ScratchFolder, "tied names are compared by their values, and not their codes") {
  Quantized const stored{{4, 5}};
  Quantized doubled = stored;
  doubled.scales[0] *= 2;
  put(path() / weights_file,
      file_with({stored.codes_item(), stored.scales_item(), doubled.codes_item("head"),
                 doubled.scales_item("head_scale_inv")}));
  once_on_ranks(2, [&](Group& group) {
    sl::Model model;
    model.tie("head", model.add("w", stored.shape, sl::init::Zeros{}));
    sl::FullySharded<sl::MixedPrecision<sl::bf16, float>, Place> tied{
        group, model, sl::wrap::None{}, {}};
    check_throws<sl::FileError>([&] { sl::load(group, path(), tied); }, {"differ at element 1"});
  });
}

TEST_CASE_FIXTURE(ScratchFolder, "scales that are not understood are refused before any write") {
  Quantized const stored{{130, 257}};
  auto const refuses = [&](std::vector<Item> const& scales, std::string const& config,
                           std::initializer_list<std::string_view> parts) {
    std::vector<Item> items = scales;
    items.push_back(stored.codes_item("fc.weight"));
    put(path() / weights_file, file_with(items));
    put(path() / "config.json", config);
    check_throws<sl::FileError>([&] { read_whole<float>(path(), "fc.weight"); }, parts);
    CHECK(read_whole<std::uint8_t>(path(), "fc.weight") == stored.codes);
  };
  Item const sound = stored.scales_item("fc.weight_scale_inv");
  refuses({}, "{}", {"'fc.weight_scale_inv' are not there", "uint8"});
  refuses({stored.scales_item("fc.weight_scale")}, "{}", {"'fc.weight_scale'", "convention"});
  refuses({stored.scales_item("fc.scale")}, "{}", {"'fc.scale'", "convention"});
  refuses({scalar(sound.name, 2)}, "{}", {"needs [2, 3] scales", "has []"});
  refuses({{sound.name, "F32", "[3,2]", sound.data}}, "{}", {"has [3, 2]", "weight_block_size"});
  refuses({{sound.name, "U8", "[2,3]", "abcdef"}}, "{}", {"are U8", "ue8m0"});
  refuses({sound}, "{", {"config.json", "not valid JSON"});
  refuses({sound}, "[]", {"config.json", "not a JSON object"});
  refuses({sound}, config_with(R"("quant_method": "quark")"), {"config.json", "quark"});
  for (std::string const tile : {"128", "[128]", "[0,128]", "[-1,128]", "[1.5,128]", "[\"1\",1]"})
    refuses({sound}, config_with(R"("weight_block_size": )" + tile), {tile, "two whole numbers"});
  refuses({sound}, config_with(R"("weight_block_size": [64, 64])"), {"needs [3, 5] scales"});
  once_on_ranks(2, [&](Group& group) {
    auto tensor = matrix(group, stored.shape, 0, "fc.weight");
    check_throws<sl::FileError>([&] { sl::load(group, path(), tensor); }, {"needs [3, 5] scales"});
    CHECK(holds(group, tensor, std::vector<float>(stored.codes.size())));
  });
}

TEST_CASE("quantising rounds to the nearest code, and copes with the ends of float32") {
  // Under a scale of one, these are every code, every tie, and the ties' neighbours.
  std::vector<float> values{448};
  for (int code = 0; code < 126; ++code) {
    float const tie = (decoded(code) + decoded(code + 1)) / 2;
    values.insert(values.end(), {-decoded(code), tie, -tie, std::nextafter(tie, 0.0F),
                                 std::nextafter(tie, 999.0F)});
  }
  auto const quantized = [](std::vector<float> const& row) {
    Quantized result{{1, std::ssize(row)}, {1, 1000}};
    sl::detail::quantize_tiles("w", sl::Box::whole(result.shape), result.tile, row.data(),
                               result.codes.data(), result.scales.data());
    return result;
  };
  Quantized const all = quantized(values);
  CHECK(all.scales == std::vector{1.0F});
  for (std::size_t i = 0; i < values.size(); ++i) CHECK(all.codes[i] == nearest_code(values[i]));

  using Limits = std::numeric_limits<float>;
  CHECK(quantized({0, 0}).scales == std::vector{1.0F});
  CHECK(quantized({-Limits::max(), 1}).values() == std::vector{-Limits::max(), 0.0F});
  CHECK(quantized({Limits::min(), 0}).values() == std::vector{Limits::min(), 0.0F});
  CHECK(quantized({Limits::denorm_min()}).values() == std::vector{0.0F});
  for (float const bad : {Limits::infinity(), Limits::quiet_NaN()})
    check_throws<sl::UsageError>([&] { quantized({1, 2, -bad}); }, {"'w'", "finite at [0, 2]"});
}

TEST_CASE("a config gains and loses its block scaling, and keeps all else") {
  std::vector<sl::detail::HeaderEntry> tensors{{"mlp.gate.weight", {4, 4}},
                                               {"embed.weight", {4, 4}},
                                               {"norm.weight", {4}},
                                               {"mlp.gate_proj.bias", {4}}};
  for (auto const& each : sl::detail::scaled_entries("mlp.gate_proj.weight", {4, 4}, {2, 3}))
    tensors.push_back(each);
  std::string const plain = "{\n  \"eps\": 1e-06,\n  \"name\": \"fp8\"\n}\n";
  std::string config = sl::detail::with_scaling(plain, tensors, {2, 3});
  CHECK(sl::detail::without_scaling(config) == plain);
  CHECK(sl::detail::with_scaling(config, tensors, {2, 3}) == config);
  std::erase_if(config, [](char letter) { return letter == ' ' || letter == '\n'; });
  check_message(config, {R"("modules_to_not_convert":["embed","lm_head","mlp.gate$"])",
                         R"("quant_method":"fp8")", R"("weight_block_size":[2,3])"});
  for (std::string const& other :
       {std::string{"not JSON"}, config_with(R"("quant_method": "awq", "cache": "fp8")")})
    CHECK(sl::detail::without_scaling(other) == other);
}

TEST_CASE_FIXTURE(ScratchFolder, "a block-scaled export has the same bytes for any sharding") {
  Quantized expected{{130, 257}};
  SUBCASE("a matrix") {}
  SUBCASE("a stack, in other tiles") { expected = Quantized{{3, 7, 11}, {4, 3}}; }
  std::vector<float> weights;
  for (std::size_t i = 0; i < expected.codes.size(); ++i) {
    float const size = static_cast<float>(expected.tile_of(i) % 5);  // some tiles are all zeros
    weights.push_back(size * std::sin(static_cast<float>(i)));
  }
  expected.quantize(weights);
  put(path() / "in", file_with({{"w", "F32", to_string(expected.shape), raw(weights)}}));
  auto const export_from = [&](int ranks, int dim, std::size_t staging_bytes) {
    fs::path const out = path() / sl::detail::concat(ranks, '-', dim);
    once_on_ranks(ranks, [&](Group& group) {
      auto tensor = matrix(group, expected.shape, dim);
      auto bias = sl::ones<float>(group, sl::ChunkSpec{}, {3}, {.name = "bias"});
      sl::load(group, path() / "in", tensor);
      sl::State const view = sl::block_scaled({tensor, bias}, any_tensor, expected.tile);
      sl::export_weights(group, out, view, {.staging_bytes = staging_bytes});
      sl::load(group, out, view);
      CHECK(holds(group, tensor, expected.values()));
    });
    return snapshot(out);
  };
  Snapshot const first = export_from(1, 0, 1 << 20);
  CHECK(export_from(3, 0, 100) == first);
  CHECK(export_from(rank_counts().back(), 1, 100'000) == first);
  fs::path const out = path() / "1-0";
  CHECK(read_whole<std::uint8_t>(out) == expected.codes);
  CHECK(read_whole<float>(out, "w_scale_inv") == expected.scales);
  CHECK(same_bits(read_whole<float>(out), expected.values()));
  CHECK(sl::TensorFiles{out}.at("bias").format_dtype == "F32");
}

TEST_CASE_FIXTURE(ScratchFolder, "tiles lie in the stored tensor, under any mapping") {
  // The engine holds each expert alone, and transposed.
  Quantized const stored{{2, 9, 11}, {4, 3}};
  put(path() / "in" / weights_file, stored.file());
  Quantized again = stored;
  std::vector<float> const values = stored.values();
  again.quantize(values);
  std::array<std::vector<float>, 2> held;
  for (std::size_t i = 0; i < values.size(); ++i)
    held[i / 99].push_back(values[i / 99 * 99 + i % 9 * 11 + i % 99 / 9]);
  on_ranks(3, [&](Group& group) {
    auto first = matrix(group, {11, 9}, 0, "w.0");
    auto second = matrix(group, {11, 9}, 1, "w.1");
    sl::State const experts = sl::mapped({first, second}, [](sl::Listing& tensors) {
      tensors.transpose("w.*", 0, 1);
      tensors.stack("w.{i}", 0, "w");
    });
    sl::State const view = sl::block_scaled(experts, {}, stored.tile);
    sl::load(group, path() / "in", view);  // with no config, the tile is the view's
    CHECK(holds(group, first, held[0]));
    CHECK(holds(group, second, held[1]));
    sl::export_weights(group, path() / "out", view);
  });
  CHECK(read_whole<std::uint8_t>(path() / "out") == again.codes);
  CHECK(read_whole<float>(path() / "out", "w_scale_inv") == again.scales);
}

TEST_CASE_FIXTURE(ScratchFolder, "block scaling is refused where it cannot be honoured") {
  once_on_ranks(2, [&](Group& group) {
    auto tensor = matrix(group, {4, 5});
    auto infinite = sl::full<float>(group, sl::ChunkSpec{}, {4, 5},
                                    std::numeric_limits<float>::infinity(), {.name = "v"});
    sl::State const view = sl::block_scaled(tensor, any_tensor);
    auto const exporting = [&](sl::State const& state) {
      return [&, state] { sl::export_weights(group, path() / "out", state); };
    };
    check_throws<sl::UsageError>([&] { sl::save(group, path() / "out", view); }, {"'w'", "a save"});
    check_throws<sl::UsageError>([&] { static_cast<void>(sl::state_dict(group, view)); },
                                 {"'w'", "a state dict"});
    check_throws<sl::UsageError>(exporting(sl::block_scaled(infinite, {})), {"'v'", "not finite"});
    check_throws<sl::UsageError>(exporting({view, sl::block_scaled(infinite, {}, {2, 2})}),
                                 {"[2, 2]", "[128, 128]"});
    check_throws<sl::UsageError>(
        exporting(sl::block_scaled(tensor, [](sl::TensorInfo const& /*tensor*/) { return false; })),
        {"picks no"});
    check_throws<sl::ShapeError>([&] { sl::block_scaled(tensor, {}, {0, 128}); }, {"[0, 128]"});
  });
  CHECK(snapshot(path()).empty());
}

}  // namespace
}  // namespace test::fp8
