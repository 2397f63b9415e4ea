// reload IN OUT RANKS [verify_first]: loads any files into shards that are cut along each dimension
// in turn, and exports those. The scripts compare the export with what PyTorch saved.

#include <shardlib/checkpoint/export.hpp>
#include <shardlib/checkpoint/load.hpp>
#include <shardlib/comm/launch.hpp>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <vector>

namespace {

/// One rank's part of a tensor like the stored one.
class Part {
 public:
  using Place = sl::Cpu;

  Part(sl::Group<> const& world, sl::StoredTensor const& stored, int number)
      : info_{stored.name, stored.shape} {
    sl::Box box = sl::Box::whole(stored.shape);
    bool const is_cut = stored.shape.ndim() > 0;
    if (is_cut) {
      int const dim = number % stored.shape.ndim();
      box.offsets[dim] = stored.shape[dim] * world.rank() / world.size();
      box.sizes[dim] = stored.shape[dim] * (world.rank() + 1) / world.size() - box.offsets[dim];
    }
    memory_.resize(box.numel() * size_of(stored.dtype));
    shard_ = {&info_,
              box,
              {0, box.numel()},
              memory_.data(),
              stored.dtype,
              sl::Memory::host,
              is_cut || world.rank() == 0};
  }

  [[nodiscard]] std::span<sl::Shard const> shards() const { return {&shard_, 1}; }
  void begin_access(sl::StreamRef<Place> /*stream*/) {}
  void end_write(sl::StreamRef<Place> /*stream*/) {}

 private:
  sl::TensorInfo info_;
  std::vector<std::byte> memory_;
  sl::Shard shard_{};
};

void reload(sl::Group<>& world, char const* in, char const* out, bool verify_first) {
  sl::TensorFiles const files = sl::open_tensor_files(world, in);
  std::deque<Part> parts;
  sl::State state;
  for (sl::StoredTensor const& stored : files.tensors())
    state.add(parts.emplace_back(world, stored, static_cast<int>(parts.size())));
  sl::load(world, files, state, {.verify_first = verify_first});
  sl::export_weights(world, out, state, {.replaces_other_model = true});
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 4) throw sl::UsageError("give IN, OUT and RANKS.");
  sl::launch(std::atoi(argv[3]),
             [&](sl::Group<>& world) { reload(world, argv[1], argv[2], argc > 4); });
} catch (sl::Error const& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
