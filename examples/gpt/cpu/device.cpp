#include "common/openmp.hpp"
#include "gpt/cpu/device.hpp"

namespace gpt {

CpuDevice::CpuDevice(sl::Group<> const& /*world*/, int threads) : threads_{threads} {
  // It holds for this thread alone. oneDNN reads it, and the bits of its products depend on it.
  omp_set_num_threads(threads);
}

void CpuDevice::share_out(Index count, std::function<void(sl::Range)> const& work) const {
  if (threads_ == 1) return work({0, count});
#pragma omp parallel for schedule(static)
  for (Index part = 0; part < threads_; ++part) {
    work({count * part / threads_, count * (part + 1) / threads_});
  }
}

}  // namespace gpt
