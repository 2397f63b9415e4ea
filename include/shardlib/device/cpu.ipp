#pragma once

#include <shardlib/device/cpu.hpp>

#include <algorithm>
#include <cstdint>

namespace shardlib {

SHARDLIB_BODY void detail::copy_host_bytes(void* to, void const* from, std::size_t bytes) {
  if (bytes >= uncached_copy_bytes) return copy_rows_uncached({to, bytes, from, bytes, bytes, 1});
  std::memcpy(to, from, bytes);
}

SHARDLIB_BODY void detail::copy_rows_uncached(RowCopy const& copy) {
#if defined(__x86_64__) && !defined(__CUDA_ARCH__)
  using Lanes [[gnu::vector_size(16), gnu::may_alias]] = long long;
  std::size_t const bytes = copy.row_bytes;
  for (std::size_t row = 0; row < copy.rows; ++row) {
    auto* const out = static_cast<std::byte*>(copy.to) + row * copy.to_pitch;
    auto const* const in = static_cast<std::byte const*>(copy.from) + row * copy.from_pitch;
    std::size_t done = std::min(-reinterpret_cast<std::uintptr_t>(out) % sizeof(Lanes), bytes);
    if (done > 0) std::memcpy(out, in, done);
    for (; done + sizeof(Lanes) <= bytes; done += sizeof(Lanes)) {
      Lanes lanes;
      std::memcpy(&lanes, in + done, sizeof(lanes));
      asm("movntdq %1, %0" : "=m"(*reinterpret_cast<Lanes*>(out + done)) : "x"(lanes));
    }
    if (done < bytes) std::memcpy(out + done, in + done, bytes - done);
  }
  asm volatile("sfence" ::: "memory");  // a later release would not order these stores
#else
  Cpu::copy_rows(copy, {});
#endif
}

SHARDLIB_BODY Cpu::StreamRef::StreamRef(Simd simd) : simd_{simd} {
  if (simd > best_simd()) {
    throw UsageError("this processor lacks that instruction set. Ask for best_simd() or less.");
  }
}

SHARDLIB_BODY std::shared_ptr<Allocator> Cpu::default_allocator() {
  return std::make_shared<detail::HostAllocator>();
}

SHARDLIB_BODY void Cpu::copy_rows(RowCopy const& copy, StreamRef /*stream*/) {
  auto const each_row = [copy](auto bytes) {
    for (std::size_t row = 0; row < copy.rows; ++row) {
      std::memcpy(static_cast<std::byte*>(copy.to) + row * copy.to_pitch,
                  static_cast<std::byte const*>(copy.from) + row * copy.from_pitch, bytes);
    }
  };
  // The rows of a single column are too short for a call of memcpy each, so it is inlined.
  if (copy.row_bytes == 2) return each_row(std::integral_constant<std::size_t, 2>{});
  if (copy.row_bytes == 4) return each_row(std::integral_constant<std::size_t, 4>{});
  if (copy.row_bytes > 0) each_row(copy.row_bytes);
}

SHARDLIB_BODY void Cpu::require_accessible(void const* data, std::string_view what) {
  if (data == nullptr) throw UsageError(what, " is null. Pass host memory.");
}

}  // namespace shardlib
