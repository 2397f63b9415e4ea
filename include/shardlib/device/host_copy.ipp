#pragma once

#include <shardlib/core/config.hpp>
#include <shardlib/device/host_copy.hpp>

#include <cstdint>
#include <cstring>

namespace shardlib::detail {

SHARDLIB_BODY void copy_host_bytes(void* to, void const* from, std::size_t bytes) {
  auto* const out = static_cast<std::byte*>(to);
  auto const* const in = static_cast<std::byte const*>(from);
  std::size_t done = 0;
#if defined(__x86_64__) && !defined(__CUDA_ARCH__)
  if (bytes >= uncached_copy_bytes) {
    using Lanes [[gnu::vector_size(16), gnu::may_alias]] = long long;
    done = -reinterpret_cast<std::uintptr_t>(out) % sizeof(Lanes);
    std::memcpy(out, in, done);
    for (; done + sizeof(Lanes) <= bytes; done += sizeof(Lanes)) {
      Lanes lanes;
      std::memcpy(&lanes, in + done, sizeof(lanes));
      asm("movntdq %1, %0" : "=m"(*reinterpret_cast<Lanes*>(out + done)) : "x"(lanes));
    }
    asm volatile("sfence" ::: "memory");  // a later release would not order these stores
  }
#endif
  std::memcpy(out + done, in + done, bytes - done);
}

}  // namespace shardlib::detail
