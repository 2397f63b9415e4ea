#pragma once

#include <shardlib/core/config.hpp>

// Compiled into the caller, so that there is no library to link.
#ifndef XXH_INLINE_ALL
#define XXH_INLINE_ALL
#endif
#include <xxhash.h>

#include <string>
#include <string_view>

namespace shardlib::detail {

/// Each run of this many bytes of a tensor has a checksum. A run stays in a core's cache between
/// its checksum and its read or write. A checked read takes at least one run.
inline constexpr std::size_t checksum_chunk_bytes = std::size_t{256} << 10;
inline constexpr std::size_t checksum_digits = 16;

/// The 64-bit XXH3 of some bytes, in lower-case hexadecimal.
std::string checksum_of(void const* data, std::size_t bytes);

inline std::string checksum_of(std::string_view text) {
  return checksum_of(text.data(), text.size());
}

/// The length of the checksums of a tensor of `bytes`.
std::size_t checksums_length(Index bytes);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/format/checksum.ipp>
#endif
