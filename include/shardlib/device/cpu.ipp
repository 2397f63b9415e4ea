#pragma once

#include <shardlib/core/uncached.hpp>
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
  constexpr std::size_t line = uncached_line_bytes;
  // The processor's own prefetching is slow to find a row, and to reach another core's cache.
  constexpr std::size_t lead = 2048;
  std::size_t const bytes = copy.row_bytes;
  auto const* const from = static_cast<std::byte const*>(copy.from);
  if (bytes == 0 || copy.rows == 0) return;
  std::size_t const last = (copy.rows - 1) * copy.from_pitch + bytes - 1;
  std::size_t const ahead = copy.rows == 1 ? lead : ceil_div(lead, bytes) * copy.from_pitch;
  for (std::size_t row = 0; row < copy.rows; ++row) {
    auto* const out = static_cast<std::byte*>(copy.to) + row * copy.to_pitch;
    std::size_t const first = row * copy.from_pitch;
    std::size_t done = std::min(-reinterpret_cast<std::uintptr_t>(out) % access_bytes, bytes);
    if (done > 0) std::memcpy(out, from + first, done);
    for (; done + line <= bytes; done += line) {
      __builtin_prefetch(from + std::min(first + done + ahead, last));
      copy_line_uncached(out + done, from + first + done);
    }
    if (done < bytes) std::memcpy(out + done, from + first + done, bytes - done);
  }
  finish_uncached_stores();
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
