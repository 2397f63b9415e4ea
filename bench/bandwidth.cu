// The bandwidth of the library's passes on one GPU, beside a device-to-device copy's.

#include <shardlib/comm/nccl.hpp>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <string>

#include "gpu_passes.hpp"

namespace {

using gpu_passes::Pass;
using sl::detail::check_cuda;

/// The median time of a pass. The untimed `filler` empties the caches, and keeps the GPU busy while
/// the pass is queued.
double median_seconds(gpu_passes::World const& world, Pass const& pass, Pass const& filler) {
  sl::Cuda::StreamRef const stream = world.side_stream();
  std::array<cudaEvent_t, 2> events{};
  for (cudaEvent_t& event : events) check_cuda(cudaEventCreate(&event), "cudaEventCreate");
  std::array<float, 15> times{};
  for (float& milliseconds : times) {
    pass.prepare();
    filler.work();
    check_cuda(cudaEventRecord(events[0], stream.get()), "cudaEventRecord");
    pass.work();
    check_cuda(cudaEventRecord(events[1], stream.get()), "cudaEventRecord");
    world.synchronize(stream);
    check_cuda(cudaEventElapsedTime(&milliseconds, events[0], events[1]), "cudaEventElapsedTime");
  }
  for (cudaEvent_t event : events) check_cuda(cudaEventDestroy(event), "cudaEventDestroy");
  std::ranges::sort(times);
  return times[times.size() / 2] / 1e3;
}

void measure_passes(gpu_passes::World const& world, sl::Index count) {
  auto const arrays = world.allocate<float>(2 * count);
  Pass const copy{"copy", 1, 8 * count, [&] {
                    sl::Cuda::copy(arrays.data(), arrays.data() + count, arrays.bytes() / 2,
                                   world.side_stream());
                  }};
  sl::for_each(world.side_stream(), 2 * count,
               gpu_passes::Randomise<float>{arrays.data(), sl::RandomKey{0, "copy"}});
  double const copy_seconds = median_seconds(world, copy, copy);
  double const copy_rate = static_cast<double>(copy.bytes) / copy_seconds;

  std::string missed;
  auto const report = [&](Pass const& pass, double seconds) {
    std::printf("%-26s", pass.name.c_str());
    if (copy_seconds == 0) {  // as on the test double
      std::printf("ran, on a clock that stands still");
    } else if (std::printf("%8.3f ms", 1e3 * seconds); pass.bytes > 0) {
      double const rate = static_cast<double>(pass.bytes) / seconds;
      std::printf("%7.0f GB/s %4.0f%% of a copy, aiming at %.0f%%", rate / 1e9,
                  100 * rate / copy_rate, 100 * pass.target);
      if (rate < pass.target * copy_rate) missed += (missed.empty() ? "" : ", ") + pass.name;
    }
    std::printf("\n");
    std::fflush(stdout);
  };
  report(copy, copy_seconds);
  auto const time = [&](Pass const& pass) { report(pass, median_seconds(world, pass, copy)); };
  gpu_passes::Passes{world, count, 0, time}.visit_all();
  if (!missed.empty()) throw std::runtime_error{"these passes are below their targets: " + missed};
}

}  // namespace

/// Takes the logarithm of the number of elements. The default needs 10 GiB.
int main(int argc, char** argv) try {
  sl::Index const count = sl::Index{1} << std::clamp(argc > 1 ? std::atoi(argv[1]) : 28, 15, 31);
  sl::launch_cuda(1, [&](gpu_passes::World& world) { measure_passes(world, count); });
} catch (sl::Error const& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
