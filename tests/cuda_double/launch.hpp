// How device work reaches the double. Apart from control.hpp, so that loops need not see nccl.h.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <utility>

namespace cuda_double {

/// True while this thread is in a call of the double or building its queues, so that a test that
/// counts `operator new` can leave the double's own allocations out.
[[nodiscard]] bool inside_double();

/// Makes `inside_double()` true on this thread for as long as it lives.
class InsideDouble {
 public:
  InsideDouble();
  ~InsideDouble();
  InsideDouble(InsideDouble const&) = delete;
  InsideDouble& operator=(InsideDouble const&) = delete;
};

/// The GPU thread on whose behalf a kernel's code now runs. Each 32, from 0, are a warp. A grid
/// sets it, so that addresses.hpp can tell whose an access is.
inline std::int64_t running_thread = 0;

/// Queues `kernel`, which may touch device memory and must not throw. As with a real launch, a
/// failure is left for `cudaGetLastError`.
void launch(cudaStream_t stream, std::function<void()> kernel);

/// The same, with the allocation that `std::function` may make charged to the double.
template <class Kernel>
void launch(cudaStream_t stream, Kernel kernel) {
  InsideDouble const inside;
  launch(stream, std::function<void()>{std::move(kernel)});
}

}  // namespace cuda_double
