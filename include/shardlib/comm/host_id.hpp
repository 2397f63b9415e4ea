#pragma once

#include <shardlib/core/hash.hpp>
#include <shardlib/device/host_memory.hpp>

#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <string>

namespace shardlib::detail {

/// Equal for processes that can share memory: those under one kernel, in one network namespace,
/// where they reach each other's local sockets. Without /proc, the host's name has to do.
inline std::uint64_t host_id() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  struct stat network{};
  ::stat("/proc/self/ns/net", &network);
  return hash_text(concat(read_after("/proc/sys/kernel/random/boot_id", "").value_or(name.data()),
                          ' ', network.st_ino));
}

}  // namespace shardlib::detail
