// The bandwidth of a step's three passes on one GPU, beside a device-to-device copy's.

#include <shardlib/comm/nccl.hpp>
#include <shardlib/core/random.hpp>
#include <shardlib/device/cuda_loops.cuh>
#include <shardlib/fsdp/fully_sharded.hpp>
#include <shardlib/optim/adamw.hpp>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <span>
#include <stdexcept>
#include <string>

namespace {

using sl::detail::check_cuda;
using Stream = sl::Cuda::StreamRef;

/// Zeros would flatter a pass: they draw less power, and take other paths in a root or a division.
template <class T>
struct Randomise {
  T* values;
  sl::RandomKey key;

  SHARDLIB_HOST_DEVICE void operator()(sl::Index i) const {
    values[i] = static_cast<T>(key.normal(i));
  }
};

/// The median time of `work` on the stream. `prepare` is not timed, and keeps the GPU busy while
/// the work is queued.
template <class Work, class Prepare>
double median_seconds(Stream stream, Work work, Prepare prepare) {
  std::array<cudaEvent_t, 2> events{};
  for (cudaEvent_t& event : events) check_cuda(cudaEventCreate(&event), "cudaEventCreate");
  std::array<float, 15> times{};
  for (float& milliseconds : times) {
    prepare();
    check_cuda(cudaEventRecord(events[0], stream.get()), "cudaEventRecord");
    work();
    check_cuda(cudaEventRecord(events[1], stream.get()), "cudaEventRecord");
    stream.synchronize();
    check_cuda(cudaEventElapsedTime(&milliseconds, events[0], events[1]), "cudaEventElapsedTime");
  }
  for (cudaEvent_t event : events) check_cuda(cudaEventDestroy(event), "cudaEventDestroy");
  std::ranges::sort(times);
  return times[times.size() / 2] / 1e3;
}

void measure_passes(sl::Group<sl::Cuda> const& world, sl::Index count) {
  constexpr sl::Index tensors = 128;
  sl::Model model;
  for (sl::Index i = 0; i < tensors; ++i) {
    model.add(std::to_string(i), {count / tensors}, sl::init::Normal{0, 0.02});
  }
  sl::FullySharded<sl::MixedPrecision<sl::bf16, float>, sl::Cuda> fsdp{world, model,
                                                                       sl::wrap::None{}};
  sl::AdamW adamw{fsdp};
  Stream const stream = world.stream();
  auto const wide = world.allocate<float>(count);
  auto const narrow = world.allocate<sl::bf16>(2 * count);
  auto randomise = [stream, draws = sl::Index{0}]<class T>(std::span<T> values) mutable {
    sl::for_each(stream, std::ssize(values),
                 Randomise<T>{values.data(), sl::RandomKey{0, "gradients"}.fork(draws++)});
  };
  randomise(std::span{wide.data(), static_cast<std::size_t>(count)});

  auto const copy = [&] { sl::Cuda::copy(narrow.data(), wide.data(), wide.bytes(), stream); };
  std::span const gradients{narrow.data(), static_cast<std::size_t>(count)};
  auto const refill = [&] { randomise(gradients); };
  auto const ordered = [&] {
    world.reduce_scatter<sl::Ordered>(gradients, wide, {.accumulate = true}, stream);
  };
  auto const native = [&] {
    world.reduce_scatter<sl::Native, float>(gradients, wide, {.accumulate = true}, stream);
  };
  auto const backward = [&] {
    fsdp.backward(fsdp.root(), stream,
                  [&](auto /*parameters*/, auto unit) { randomise(unit.flat()); });
    fsdp.begin_access(stream);
  };
  auto const measure = [&] { sl::measure(adamw, stream); };
  auto const update = [&] { sl::apply(adamw, sl::Clip<sl::L2>{1}, stream); };

  // Bytes count what is read and what is written.
  double const copy_seconds = median_seconds(stream, copy, copy);
  bool all_reach = true;
  auto const print = [&](char const* name, double bytes_per_element, double seconds) {
    if (copy_seconds == 0) {  // as on the test double
      std::printf("%-8s ran, on a clock that stands still\n", name);
      return;
    }
    double const rate = bytes_per_element * static_cast<double>(count) / seconds;
    double const share = (bytes_per_element / seconds) / (8 / copy_seconds);
    std::printf("%-8s %7.0f GB/s %4.0f%% of a copy\n", name, rate / 1e9, 100 * share);
    all_reach = all_reach && share >= 0.85;
  };
  print("copy", 4 + 4, copy_seconds);
  print("ordered", 2 + 4 + 4, median_seconds(stream, ordered, refill));
  constexpr double cast_and_fold = (2 + 4) + (4 + 4 + 4);
  print("native", cast_and_fold, median_seconds(stream, native, refill));
  print("measure", 4, median_seconds(stream, measure, backward));
  print("update", 16 + 12 + 2, median_seconds(stream, update, [&] { backward(), measure(); }));
  std::fflush(stdout);
  if (auto const last = adamw.last_report(stream).read(); last.skipped || last.clip_factor >= 1) {
    throw std::logic_error{"the last update did not clip and apply its gradients"};
  }
  if (!all_reach) throw std::runtime_error{"a pass is below its target of 85% of a copy"};
}

}  // namespace

/// Takes the logarithm of the number of elements. The default needs 8 GiB.
int main(int argc, char** argv) try {
  sl::Index const count = sl::Index{1} << std::clamp(argc > 1 ? std::atoi(argv[1]) : 28, 13, 34);
  sl::launch_cuda(1, [&](sl::Group<sl::Cuda>& world) { measure_passes(world, count); });
} catch (sl::Error const& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
