#include <chrono>

#include "common/openmp.hpp"
#include "lm/cpu/device.hpp"

namespace lm {
namespace {

thread_local CpuDevice::Seconds spent{};

template <class Work>
void add_time_of(double& seconds, Work const& work) {
  auto const start = std::chrono::steady_clock::now();
  work();
  seconds += std::chrono::duration<double>{std::chrono::steady_clock::now() - start}.count();
}

}  // namespace

CpuDevice::CpuDevice(sl::Group<> const& /*world*/, int threads) : threads_{threads} {
  // It holds for this thread alone. oneDNN reads it, and the bits of its products depend on it.
  omp_set_num_threads(threads);
}

CpuDevice::Seconds CpuDevice::seconds() { return spent; }

void CpuDevice::multiply(Product const& product, void const* a, void const* b, void* c) {
  add_time_of(spent.products, [&] { multiplier_.multiply(product, a, b, c); });
}

void CpuDevice::share_out(Index count, std::function<void(sl::Range)> const& work) const {
  add_time_of(spent.other_maths, [&] {
    if (threads_ == 1) return work({0, count});
#pragma omp parallel for schedule(static)
    for (Index part = 0; part < threads_; ++part) {
      work({count * part / threads_, count * (part + 1) / threads_});
    }
  });
}

}  // namespace lm
