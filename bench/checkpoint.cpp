// Saving and loading three fp32 copies of GPT-2 124M, each tensor cut along its rows.

#include <shardlib/checkpoint/background.hpp>
#include <shardlib/checkpoint/load.hpp>
#include <shardlib/tensor/create.hpp>

#include <cstdlib>
#include <deque>
#include <optional>

#include "gpt2_shapes.hpp"
#include "two_ranks.hpp"

namespace {

using Tensor = sl::ShardedTensor<float, sl::ChunkSpec>;

struct Workload {
  explicit Workload(sl::Group<> const& world) {
    sl::Model<> const model = bench::gpt2_shapes();
    for (std::string const kind : {"p.", "m.", "v."}) {
      for (std::size_t i = 0; i < model.tensors().size(); ++i) {
        state.add(tensors.emplace_back(sl::rand<float>(
            world, sl::ChunkSpec{}, model.tensors()[i].shape, {.name = kind + std::to_string(i)})));
        elements += tensors.back().local_shards()[0].view.size();
      }
    }
  }

  /// The yardstick of a stall.
  void copy_to(float* memory) const {
    for (Tensor const& tensor : tensors)
      memory = std::ranges::copy(tensor.local_shards()[0].view, memory).out;
    benchmark::ClobberMemory();
  }

  /// The yardstick of a save: the same bytes over an old file, with no format and no checksum.
  void write_to(std::string const& path) const {
    std::unique_ptr<std::FILE, int (*)(std::FILE*)> const file{std::fopen(path.c_str(), "we"),
                                                               &std::fclose};
    bool is_written = file != nullptr;
    for (Tensor const& tensor : tensors) {
      auto const values = tensor.local_shards()[0].view.span();
      is_written =
          is_written && std::fwrite(values.data(), values.size_bytes(), 1, file.get()) == 1;
    }
    if (is_written && std::fflush(file.get()) == 0 && ::fsync(::fileno(file.get())) == 0) return;
    throw sl::FileError("cannot write '", path, "'. Free some space, or set BENCH_FOLDER.");
  }

  std::deque<Tensor> tensors;
  sl::State state;
  sl::Index elements = 0;
};

void add_benchmarks(sl::Group<>& world, bench::Ranks const& ranks, Workload const& work,
                    std::filesystem::path const& path) {
  auto const add = [&](char const* name, auto const& timed) {
    bench::add(name, 3, [&, timed](benchmark::State& state) {
      bench::time_together(state, ranks, 1, timed);
    });
  };
  add("save", [&, path] { sl::save(world, path, work.state); });
  add("raw_write", [&, path] { work.write_to(path.string() + std::to_string(world.rank())); });
  add("load", [&, path] { sl::load(world, path, work.state); });
  add("verified_load", [&, path] { sl::load(world, path, work.state, {.verify_first = true}); });
  bench::add("stall", 3, [&, path](benchmark::State& state) {
    sl::BackgroundSaver saver{world};
    bench::time_together(
        state, ranks, 1, [&] { saver.save(path, work.state); }, [&] { saver.wait(); });
    saver.wait();
  });
  bench::add("copy", 3, [&](benchmark::State& state) {
    sl::Buffer<float> const memory{work.elements, {}};
    bench::time_together(state, ranks, 1, [&] { work.copy_to(memory.data()); });
  });
}

}  // namespace

int main(int argc, char** argv) {
  char const* const folder = std::getenv("BENCH_FOLDER");
  if (folder == nullptr) {
    std::fputs("Set BENCH_FOLDER to a folder on the disk to measure, or use bench/run.\n", stderr);
    return 2;
  }
  return bench::run_on_two_ranks(argc, argv, [&](sl::Group<>& world, bench::Ranks const& ranks) {
    auto work = std::make_unique<Workload>(world);
    add_benchmarks(world, ranks, *work, std::filesystem::path{folder} / "shardlib");
    return work;
  });
}
