#pragma once

#include <shardlib/checkpoint/format/checksum.hpp>

namespace shardlib::detail {

SHARDLIB_BODY std::string checksum_of(void const* data, std::size_t bytes) {
  std::uint64_t hash = XXH3_64bits(data, bytes);
  std::string digits(checksum_digits, '0');
  for (auto digit = digits.rbegin(); digit != digits.rend(); ++digit, hash >>= 4) {
    *digit = "0123456789abcdef"[hash & 15];
  }
  return digits;
}

SHARDLIB_BODY std::size_t checksums_length(Index bytes) {
  return ceil_div(static_cast<std::size_t>(bytes), std::size_t{checksum_chunk_bytes}) *
         checksum_digits;
}

}  // namespace shardlib::detail
