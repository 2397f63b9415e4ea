#pragma once

#include <shardlib/device/cpu.hpp>

namespace shardlib {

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
  // A column's rows are too short to bear a call each.
  if (copy.row_bytes == 2) return each_row(std::integral_constant<std::size_t, 2>{});
  if (copy.row_bytes == 4) return each_row(std::integral_constant<std::size_t, 4>{});
  if (copy.row_bytes > 0) each_row(copy.row_bytes);
}

SHARDLIB_BODY void Cpu::require_accessible(void const* data, std::string_view what) {
  if (data == nullptr) throw UsageError(what, " is null. Pass host memory.");
}

}  // namespace shardlib
