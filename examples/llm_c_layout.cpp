// An engine that keeps GPT-2 as llm.c does: in 16 tensors, with its layers stacked, its matrices
// transposed and its vocabulary padded. It loads a published folder, and exports it again.
//
//   llm_c_layout FOLDER OUT [RANKS [MEMORY]]
//
// If MEMORY is given, that file gets the floats that the engine computes with, end to end.

#include <shardlib/checkpoint/export.hpp>
#include <shardlib/checkpoint/load.hpp>
#include <shardlib/comm/launch.hpp>
#include <shardlib/fsdp/fully_sharded.hpp>

#include <cstdio>
#include <filesystem>
#include <fstream>
#include <string>

namespace {

using Path = std::filesystem::path;

/// They are also in config.json, but the tensors tell them with no JSON parser.
struct Sizes {
  explicit Sizes(sl::TensorFiles const& files)
      : prefix{files.find("wte.weight") == nullptr ? "transformer." : ""},
        vocabulary{files.at(prefix + "wte.weight").shape[0]},
        positions{files.at(prefix + "wpe.weight").shape[0]},
        width{files.at(prefix + "wpe.weight").shape[1]} {
    while (files.find(prefix + "h." + std::to_string(layers) + ".ln_1.bias") != nullptr) ++layers;
  }

  std::string prefix;
  sl::Index vocabulary;
  sl::Index positions;
  sl::Index width;
  sl::Index layers = 0;
};

/// The tensors are in llm.c's order, with its names beside them. All start at 1, so that it shows
/// if a load misses the padding.
sl::Model<> engine_model(Sizes const& sizes) {
  sl::Index const l = sizes.layers;
  sl::Index const c = sizes.width;
  sl::Index const padded = (sizes.vocabulary + 127) / 128 * 128;  // 50,304
  sl::init::Ones const ones;
  sl::Model model;
  model.add("wte.weight", {padded, c}, ones);              // wte
  model.add("wpe.weight", {sizes.positions, c}, ones);     // wpe
  model.add("h.ln_1.weight", {l, c}, ones);                // ln1w
  model.add("h.ln_1.bias", {l, c}, ones);                  // ln1b
  model.add("h.attn.c_attn.weight", {l, 3 * c, c}, ones);  // qkvw
  model.add("h.attn.c_attn.bias", {l, 3 * c}, ones);       // qkvb
  model.add("h.attn.c_proj.weight", {l, c, c}, ones);      // attprojw
  model.add("h.attn.c_proj.bias", {l, c}, ones);           // attprojb
  model.add("h.ln_2.weight", {l, c}, ones);                // ln2w
  model.add("h.ln_2.bias", {l, c}, ones);                  // ln2b
  model.add("h.mlp.c_fc.weight", {l, 4 * c, c}, ones);     // fcw
  model.add("h.mlp.c_fc.bias", {l, 4 * c}, ones);          // fcb
  model.add("h.mlp.c_proj.weight", {l, c, 4 * c}, ones);   // fcprojw
  model.add("h.mlp.c_proj.bias", {l, c}, ones);            // fcprojb
  model.add("ln_f.weight", {c}, ones);                     // lnfw
  model.add("ln_f.bias", {c}, ones);                       // lnfb
  return model;
}

void run(sl::Group<>& world, Path const& published, Path const& exported, Path const& memory) {
  Sizes const sizes{sl::open_tensor_files(world, published)};
  sl::FullySharded fsdp{world, engine_model(sizes), sl::wrap::None{}};

  auto const as_published = [&](sl::Listing& tensors) {
    tensors.trim("wte.weight", 0, sizes.vocabulary);
    tensors.transpose("h.*.c_*.weight", 1, 2);
    tensors.unstack("h.{tensor}", 0, "h.{layer}.{tensor}");
  };
  sl::State const gpt2 = sl::prefixed(sizes.prefix, sl::mapped(fsdp, as_published));
  auto const is_mask = [](std::string const& name) { return name.ends_with(".attn.bias"); };
  sl::load(world, published, gpt2, {.drop = is_mask});
  sl::export_weights(world, exported, gpt2, {.files = sl::read_model_files(published).files});

  if (memory.empty()) return;
  fsdp.forward(fsdp.root(), world.stream(), [&](auto parameters) {
    if (world.rank() != 0) return;
    std::ofstream file;
    file.exceptions(std::ios::failbit | std::ios::badbit);
    file.open(memory, std::ios::binary);
    for (auto const& entry : parameters.layout().entries()) {
      auto const bytes = std::as_bytes(parameters[entry.id].span());
      file.write(reinterpret_cast<char const*>(bytes.data()), std::ssize(bytes));
    }
    file.close();
  });
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 3) {
    std::fprintf(stderr, "usage: %s FOLDER OUT [RANKS [MEMORY]]\n", argv[0]);
    return 2;
  }
  sl::launch(argc > 3 ? std::stoi(argv[3]) : 3,
             [&](sl::Group<>& world) { run(world, argv[1], argv[2], argc > 4 ? argv[4] : ""); });
} catch (std::exception const& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
