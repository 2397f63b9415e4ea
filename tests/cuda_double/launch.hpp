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

/// The GPU threads on whose behalf a kernel's code now runs. A grid keeps it up to date, so that
/// addresses.hpp can tell whose an access is.
struct Running {
  static constexpr int all_lanes = -1;

  std::int64_t group = 0;
  int lanes = 1;  ///< The threads in each group.
  int lane = all_lanes;
  int syncs = 0;  ///< How often the group's lanes have waited for each other.
};

inline Running running;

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
