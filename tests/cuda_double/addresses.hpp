// Whether neighbouring threads touch neighbouring addresses, and whether any race. See README.md.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>

namespace cuda_double {

/// What a kernel's warps read and write in device memory.
struct Traffic {
  /// In lines of 128 bytes, of which their request uses at least half.
  std::int64_t coalesced_bytes = 0;
  /// The rest. Each counts once for an instruction, since what all warps read stays in the cache.
  std::int64_t scattered_bytes = 0;
  /// Accesses that nothing orders against another thread's to the same byte, where either writes.
  std::int64_t races = 0;

  [[nodiscard]] std::int64_t bytes() const { return coalesced_bytes + scattered_bytes; }
  [[nodiscard]] double coalesced_share() const {
    return static_cast<double>(coalesced_bytes) / static_cast<double>(bytes());
  }
};

/// The traffic of the kernels that `work` queues, by a name that holds the kernel's type. It sees
/// only code that was compiled as the target `traced_addresses` says.
[[nodiscard]] std::map<std::string, Traffic> traffic_of(std::function<void()> const& work);

}  // namespace cuda_double
