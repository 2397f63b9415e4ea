// A checkpoint view of your own: the engine has q, k and v in one matrix, and its files have three.

#include <shardlib/checkpoint/export.hpp>
#include <shardlib/checkpoint/load.hpp>
#include <shardlib/comm/launch.hpp>
#include <shardlib/fsdp/fully_sharded.hpp>

#include <cstdio>
#include <string>
#include <utility>

struct Unfused {
  sl::State state;

  [[nodiscard]] sl::Listing list(sl::ViewRequest const& request) const {
    sl::Listing listing = state.list(request);
    for (sl::ListedTensor const& tensor : std::exchange(listing.tensors, {})) {
      if (!tensor.name().ends_with("qkv")) {
        listing.tensors.push_back(tensor);
        continue;
      }
      std::string const stem = tensor.name().substr(0, tensor.name().size() - 3);
      sl::Index const rows = tensor.shape[0] / 3;
      for (sl::Index i = 0; i < 3; ++i)
        listing.tensors.push_back(tensor.rows({i * rows, (i + 1) * rows}, stem + "qkv"[i]));
    }
    return listing;
  }
};

void run(sl::Group<>& world, std::filesystem::path const& folder) {
  sl::Model model;
  model.add("attention.qkv", {30, 10}, sl::init::Normal{});
  model.add("norm", {10}, sl::init::Ones{});
  sl::FullySharded fsdp{world, model, sl::wrap::None{}};

  sl::export_weights(world, folder, sl::cast_to(sl::DType::bfloat16, Unfused{fsdp}));
  sl::load(world, folder, Unfused{fsdp});
}

/// Takes a folder for the export.
int main(int argc, char** argv) {
  auto const folder = std::filesystem::path{argc > 1 ? argv[1] : "."} / "own-view-export";
  sl::launch(4, [&](sl::Group<>& world) { run(world, folder); });
  sl::TensorFiles const files{folder};
  for (sl::StoredTensor const& tensor : files.tensors())
    std::printf("%s has %d; ", tensor.name.c_str(), static_cast<int>(tensor.shape.numel()));
  std::printf("\n");
  remove_all(folder);
}
