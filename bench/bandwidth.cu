// The bandwidth of a step's three passes on one GPU, beside a device-to-device copy's.

#include <shardlib/comm/nccl.hpp>
#include <shardlib/device/cuda_loops.cuh>
#include <shardlib/fsdp/fully_sharded.hpp>
#include <shardlib/optim/adamw.hpp>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>

namespace {

using sl::detail::check_cuda;
using Stream = sl::Cuda::StreamRef;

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
  sl::Cuda::zero(wide.data(), wide.bytes(), stream);

  auto const copy = [&] { sl::Cuda::copy(narrow.data(), wide.data(), wide.bytes(), stream); };
  std::span const gradients{narrow.data(), static_cast<std::size_t>(count)};
  auto const ordered = [&] {
    world.reduce_scatter<sl::Ordered>(gradients, wide, {.accumulate = true}, stream);
  };
  auto const native = [&] {
    world.reduce_scatter<sl::Native, float>(gradients, wide, {.accumulate = true}, stream);
  };
  auto const backward = [&] {
    fsdp.backward(fsdp.root(), stream, [](auto /*parameters*/, auto /*gradients*/) {});
    fsdp.begin_access(stream);
  };
  auto const measure = [&] { sl::measure(adamw, stream); };
  auto const update = [&] { sl::apply(adamw, sl::Clip<sl::L2>{1}, stream); };

  // Bytes count what is read and what is written.
  double const limit = 8.0 * static_cast<double>(count) / median_seconds(stream, copy, copy);
  bool all_reach = true;
  auto const print = [&](char const* name, double bytes_per_element, double seconds) {
    double const rate = bytes_per_element * static_cast<double>(count) / seconds;
    std::printf("%-8s %7.0f GB/s %4.0f%% of a copy\n", name, rate / 1e9, 100 * rate / limit);
    all_reach = all_reach && rate >= 0.85 * limit;
  };
  std::printf("%-8s %7.0f GB/s\n", "copy", limit / 1e9);
  print("ordered", 2 + 4 + 4, median_seconds(stream, ordered, copy));
  print("native", (2 + 4) + (4 + 4 + 4), median_seconds(stream, native, copy));  // a cast, a fold
  print("measure", 4, median_seconds(stream, measure, backward));
  print("update", 16 + 12 + 2, median_seconds(stream, update, [&] { backward(), measure(); }));
  if (sl::measure(adamw, stream).read().updates == 0) throw std::logic_error{"nothing was updated"};
  std::fflush(stdout);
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
