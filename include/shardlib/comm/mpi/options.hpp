#pragma once

#include <shardlib/core/config.hpp>

#include <chrono>
#include <cstddef>

namespace shardlib {

/// Every rank gives the same options. Subgroups inherit them.
struct MpiOptions {
  /// How long a call may take before the job ends.
  std::chrono::milliseconds timeout = std::chrono::minutes{10};
  /// Compare every call across ranks, as set-up always does. Each then costs one more exchange.
  bool check_calls = false;
  /// A subgroup whose ranks are all on one host uses shared memory instead of MPI.
  bool shared_memory_subgroups = true;
  /// A hint: the bytes that `Ordered` stages for one peer at a time. Zero picks a size.
  std::size_t chunk_bytes = 0;
  /// Longer transfers are cut into messages of this size. MPI counts with an `int`.
  std::size_t max_message_bytes = std::size_t{1} << 30;
};

}  // namespace shardlib
