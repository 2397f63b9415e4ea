// Moving GPT-2 124M between layouts. By default two ranks turn rows into columns. With BENCH_RANKS,
// that many save it whole into BENCH_FOLDER. With BENCH_PLANS, one rank plans for Llama 405B.

#include <shardlib/checkpoint/save.hpp>
#include <shardlib/tensor/create.hpp>
#include <shardlib/tensor/reshard.hpp>

#include <cstdlib>
#include <deque>

#include "gpt2_shapes.hpp"
#include "transfer_plans.hpp"
#include "two_ranks.hpp"

namespace {

/// The model's tensors, each cut along one dimension.
template <class T>
struct Cut {
  Cut(sl::Group<> const& group, int dim) {
    sl::Model<> const model = bench::gpt2_shapes();
    for (sl::TensorInfo const& tensor : model.tensors()) {
      holdings.add(tensors.emplace_back(
          sl::ones<T>(group, sl::ChunkSpec{dim}, tensor.shape, {.name = tensor.name})));
    }
  }

  std::deque<sl::ShardedTensor<T, sl::ChunkSpec>> tensors;
  sl::Holdings holdings;
};

template <class T>
void time_transfer(benchmark::State& state, sl::Group<> const& world, bench::Ranks const& ranks) {
  Cut<float> const rows{world, 0};
  Cut<T> const columns{world, -1};
  sl::Transfer transfer{world, rows.holdings, columns.holdings};
  bench::time_together(state, ranks, 2, [&] { transfer.run(); });
}

/// The yardstick: each rank copies its share once, with `copy(to, from, bytes)`.
template <class Copy>
void time_copy(benchmark::State& state, sl::Group<> const& world, bench::Ranks const& ranks,
               Copy copy) {
  Cut<float> const from{world, 0};
  Cut<float> const to{world, 0};
  bench::time_together(state, ranks, 2, [&] {
    for (std::size_t i = 0; i < from.tensors.size(); ++i) {
      auto const values = from.tensors[i].local_shards()[0].view.span();
      copy(to.tensors[i].local_shards()[0].view.data(), values.data(), values.size_bytes());
    }
    benchmark::ClobberMemory();
  });
}

void add_rows_to_columns(sl::Group<>& world, bench::Ranks const& ranks) {
  bench::add("copy", 15, [&](benchmark::State& state) {
    time_copy(state, world, ranks, [](auto... arguments) { std::memcpy(arguments...); });
  });
  bench::add("transfer", 15,
             [&](benchmark::State& state) { time_transfer<float>(state, world, ranks); });
  bench::add("uncached_copy", 15, [&](benchmark::State& state) {
    time_copy(state, world, ranks, [](void* to, void const* from, std::size_t bytes) {
      sl::detail::copy_rows_uncached({to, bytes, from, bytes, bytes, 1});
    });
  });
  bench::add("bf16", 15,
             [&](benchmark::State& state) { time_transfer<sl::bf16>(state, world, ranks); });
  bench::add("plan", 15, [&](benchmark::State& state) {
    Cut<float> const rows{world, 0};
    Cut<float> const columns{world, -1};
    bench::time_together(state, ranks, 2, [&] {
      benchmark::DoNotOptimize(sl::Transfer{world, rows.holdings, columns.holdings}.cost());
    });
  });
  bench::add("reshard", 15, [&](benchmark::State& state) {
    Cut<float> const rows{world, 0};
    Cut<float> columns{world, -1};
    bench::time_together(state, ranks, 2, [&] {
      for (std::size_t i = 0; i < rows.tensors.size(); ++i)
        sl::reshard_into(rows.tensors[i], columns.tensors[i]);
    });
  });
}

/// Two ranks hold a fully sharded model, and two others its columns in bf16.
void add_hand_over(sl::Group<>& world, bench::Ranks const& ranks) {
  bench::add("hand_over", 15, [&](benchmark::State& state) {
    auto const time = [&](sl::Holdings const& from, sl::Holdings const& to) {
      sl::Transfer transfer{world, from, to};
      bench::time_together(state, ranks, 2, [&] { transfer.run(); });
    };
    sl::Group<> const own = world.split(world.rank() / 2).value_or(world);
    if (world.rank() >= 2) return time({}, Cut<sl::bf16>{own, -1}.holdings);
    bench::ShardedGpt2 fsdp{own, bench::gpt2_shapes(), sl::wrap::ByKind{"Block"}};
    time(fsdp, {});
  });
}

void add_full_save(sl::Group<>& world, bench::Ranks const& ranks, std::filesystem::path path) {
  bench::add("full_save_" + std::to_string(world.size()), 5,
             [&, path = std::move(path)](benchmark::State& state) {
               Cut<float> rows{world, 0};
               sl::State all;
               for (auto& tensor : rows.tensors) all.add(tensor);
               bench::time_together(state, ranks, 1,
                                    [&] { sl::save(world, path, sl::FullView{all}); });
             });
}

}  // namespace

int main(int argc, char** argv) {
  return bench::run_program(argc, argv, [] {
    if (std::getenv("BENCH_PLANS") != nullptr) return bench::run_on_processes(1, bench::add_plans);
    char const* const count = std::getenv("BENCH_RANKS");
    if (count == nullptr) return bench::run_on_processes(2, add_rows_to_columns);
    char const* const folder = std::getenv("BENCH_FOLDER");
    if (folder == nullptr) throw sl::UsageError("set BENCH_FOLDER to a folder, or use bench/run.");
    bench::run_on_processes(std::stoi(count), [&](sl::Group<>& world, bench::Ranks const& ranks) {
      if (world.size() == 4) add_hand_over(world, ranks);
      add_full_save(world, ranks, std::filesystem::path{folder} / "whole");
    });
  });
}
