#pragma once

#include <thrust/execution_policy.h>

#include "support/harness.hpp"

namespace test {

/// Calls `work(Thrust's execution policy)`, which may touch device memory in the stream's order.
template <class Work>
void with_thrust(Stream stream, Work work) {
  work(thrust::cuda::par_nosync.on(stream.get()));
}

}  // namespace test
