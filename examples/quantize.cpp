// quantize FROM TO [ROWS]: loads a Hugging Face model, plain or block-scaled, and exports it with
// the matrices of its projections as block-scaled FP8. Given a format of rows, such as int4, it
// quantises the rows of its embeddings instead.

#include <shardlib/checkpoint/block_scaled.hpp>
#include <shardlib/checkpoint/export.hpp>
#include <shardlib/checkpoint/load.hpp>
#include <shardlib/checkpoint/quantized_rows.hpp>
#include <shardlib/comm/launch.hpp>
#include <shardlib/fsdp/fully_sharded.hpp>
#include <shardlib/optim/parameter_group.hpp>

#include <array>
#include <cstdio>
#include <optional>

using Path = std::filesystem::path;

sl::RowFormat row_format_named(std::string_view name) {
  using enum sl::RowFormat;
  for (sl::RowFormat const format : {int8, int4, torchrec_int8, torchrec_int4}) {
    if (to_string(format) == name) return format;
  }
  throw sl::UsageError("the format of rows must be int8, int4, torchrec_int8 or torchrec_int4.");
}

void quantize(sl::Group<>& world, Path const& from, Path const& to,
              std::optional<sl::RowFormat> rows = {}) {
  sl::TensorFiles const files = sl::open_tensor_files(world, from);
  sl::Model model;
  for (sl::StoredTensor const& tensor : files.tensors()) {
    if (!tensor.name.ends_with("_scale_inv"))
      model.add(tensor.name, tensor.shape, sl::init::Zeros{});
  }
  sl::FullySharded fsdp{world, model, sl::wrap::None{}};
  sl::load(world, files, fsdp);

  if (rows) {
    sl::RowFormat const format = *rows;
    sl::export_weights(world, to, sl::quantized_rows(fsdp, format, sl::name_contains("embed")));
    return;
  }
  sl::export_weights(world, to, sl::block_scaled(fsdp, sl::name_contains("_proj")),
                     {.files = sl::read_model_files(from).files});
}

/// Without arguments, it makes a small model of its own to work on.
void demonstrate() {
  Path const folder = "quantize-export";
  sl::launch(3, [&](sl::Group<>& world) {
    sl::Model model;
    model.add("q_proj.weight", {130, 257}, sl::init::Full{0.875});
    sl::FullySharded plain{world, model, sl::wrap::None{}};
    sl::export_weights(world, folder / "plain", plain);
    quantize(world, folder / "plain", folder / "fp8");
  });

  sl::TensorFiles const files{folder / "fp8"};
  sl::Box const corner{.offsets = {128, 254}, .sizes = {2, 3}};
  std::array<float, 6> values{};
  std::array<std::uint8_t, 6> codes{};
  files.read_box<float>("q_proj.weight", corner, values);
  files.read_box<std::uint8_t>("q_proj.weight", corner, codes);
  std::printf("the code %d stands for %.3f\n", codes.back(), static_cast<double>(values.back()));
  remove_all(folder);
}

int main(int argc, char** argv) try {
  if (argc == 3 || argc == 4) {
    auto const rows = argc == 4 ? std::optional{row_format_named(argv[3])} : std::nullopt;
    sl::launch(3, [&](sl::Group<>& world) { quantize(world, argv[1], argv[2], rows); });
  } else if (argc == 1) {
    demonstrate();
  } else {
    throw sl::UsageError("give the model's folder, and a folder to export to.");
  }
} catch (std::exception const& error) {
  std::fprintf(stderr, "quantize: %s\n", error.what());
  return 1;
}
