#pragma once

#include <shardlib/core/hash.hpp>
#include <shardlib/device/host_id.hpp>
#include <shardlib/device/host_memory.hpp>

#include <sys/stat.h>
#include <unistd.h>

#include <array>

namespace shardlib::detail {

SHARDLIB_BODY std::uint64_t host_id() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  struct stat network{};
  ::stat("/proc/self/ns/net", &network);
  return hash_text(concat(read_after("/proc/sys/kernel/random/boot_id", "").value_or(name.data()),
                          ' ', network.st_ino));
}

}  // namespace shardlib::detail
