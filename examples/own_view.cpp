// A checkpoint view of your own, which keeps only the first rows of each table of positions.

#include <shardlib/checkpoint/export.hpp>
#include <shardlib/checkpoint/load.hpp>
#include <shardlib/comm/launch.hpp>
#include <shardlib/fsdp/fully_sharded.hpp>

#include <cstdio>
#include <string>

struct Shortened {
  sl::State state;
  sl::Index positions;

  [[nodiscard]] sl::Listing list(sl::ViewRequest const& request) const {
    sl::Listing listing = state.list(request);
    for (sl::ListedTensor& tensor : listing.tensors) {
      if (tensor.name().ends_with("positions") && tensor.shape[0] > positions)
        tensor = tensor.slice(0, {0, positions}, tensor.name());
    }
    return listing;
  }
};

void run(sl::Group<>& world, std::filesystem::path const& folder) {
  sl::Model model;
  model.add("positions", {30, 10}, sl::init::Normal{});
  model.add("norm", {10}, sl::init::Ones{});
  sl::FullySharded fsdp{world, model, sl::wrap::None{}};

  sl::export_weights(world, folder, sl::cast_to(sl::DType::bfloat16, Shortened{fsdp, 12}));
  sl::load(world, folder, Shortened{fsdp, 12});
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
