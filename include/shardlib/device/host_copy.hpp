#pragma once

#include <cstddef>

namespace shardlib::detail {

/// A copy of this size evicts its own start from the cache, so it loses nothing by going around it.
inline constexpr std::size_t uncached_copy_bytes = std::size_t{16} << 20;

/// As `memcpy`. A large copy uses non-temporal stores, which do not read the lines that they
/// overwrite. glibc does so only past a share of the whole socket's cache, which in a virtual
/// machine can be hundreds of megabytes.
void copy_host_bytes(void* to, void const* from, std::size_t bytes);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/device/host_copy.ipp>
#endif
