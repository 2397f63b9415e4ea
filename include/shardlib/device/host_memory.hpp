#pragma once

#include <shardlib/core/error.hpp>
#include <shardlib/device/allocator.hpp>

#include <unistd.h>

#include <limits>
#include <optional>
#include <string>

namespace shardlib::detail {

inline std::size_t page_bytes() { return static_cast<std::size_t>(::sysconf(_SC_PAGESIZE)); }
inline constexpr std::size_t huge_page_bytes = std::size_t{2} << 20;

/// The rest of the first line that holds `key`, in one of the kernel's small text files.
std::optional<std::string> read_after(std::string const& path, std::string_view key);
std::optional<std::uint64_t> read_number(std::string const& path, std::string_view key = "");

inline constexpr std::uint64_t unlimited = std::numeric_limits<std::uint64_t>::max();

/// The least room under the limit of a control group or any of its parents. Cached files count as
/// room, because the kernel drops them before it kills.
std::uint64_t cgroup_room(std::string const& root, std::string group, char const* limit_file,
                          char const* usage_file, std::string const& stat_prefix);

/// Bytes that this host, or this container, can still give without swapping or killing.
std::uint64_t free_host_memory();

/// Bytes that this process can still take under `ulimit -d`, which spares mapped files.
std::uint64_t free_process_memory();

/// Throws unless the bytes are free. Linux would grant any request, and kill the process later.
void require_host_memory(std::string_view what, std::uint64_t bytes);

/// The error for a refused `mmap`, which usually means a limit that `ulimit` has set.
OutOfMemoryError mapping_refused(std::uint64_t bytes);

/// Makes untouched pages resident, from the calling thread's NUMA node, so that no step faults.
void prefault(void* data, std::size_t bytes);

/// Small buffers come from the heap; large ones are resident, on huge pages where there are any.
class HostAllocator final : public Allocator {
 public:
  SHARDLIB_BODY void* allocate(std::size_t bytes, NativeStream /*stream*/) override;
  SHARDLIB_BODY void deallocate(void* data, std::size_t bytes,
                                NativeStream /*stream*/) noexcept override;

 private:
  static constexpr std::align_val_t alignment{64};

  /// The kernel aligns a mapping to huge pages when its length is a multiple of one.
  static std::size_t length(std::size_t bytes) { return round_up(bytes, huge_page_bytes); }
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/device/host_memory.ipp>
#endif
