#pragma once

#include <shardlib/device/host_memory.hpp>

#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <memory>

namespace shardlib::detail {

SHARDLIB_BODY std::optional<std::string> read_after(std::string const& path, std::string_view key) {
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> const file{std::fopen(path.c_str(), "re"),
                                                             &std::fclose};
  std::array<char, 1024> buffer{};
  while (file && std::fgets(buffer.data(), buffer.size(), file.get()) != nullptr) {
    std::string_view line{buffer.data()};
    line = line.substr(0, line.find('\n'));
    if (auto const at = line.find(key); at != std::string_view::npos) {
      return std::string{line.substr(at + key.size())};
    }
  }
  return std::nullopt;
}

SHARDLIB_BODY std::optional<std::uint64_t> read_number(std::string const& path,
                                                       std::string_view key) {
  auto const text = read_after(path, key);
  if (!text) return std::nullopt;
  char* end = nullptr;
  std::uint64_t const number = std::strtoull(text->c_str(), &end, 10);
  return end == text->c_str() ? std::nullopt : std::optional{number};
}

SHARDLIB_BODY SHARDLIB_NOINLINE std::uint64_t cgroup_room(std::string const& root,
                                                          std::string group, char const* limit_file,
                                                          char const* usage_file,
                                                          std::string const& stat_prefix) {
  std::uint64_t room = unlimited;
  while (true) {
    std::string const folder = root + group + '/';
    if (auto const limit = read_number(folder + limit_file)) {
      auto const stat = [&](char const* key) {
        return read_number(folder + "memory.stat", stat_prefix + key).value_or(0);
      };
      std::uint64_t const cached = stat(stat_prefix.empty() ? "file " : "cache ");
      std::uint64_t const droppable = cached - std::min(cached, stat("shmem "));
      std::uint64_t const usage = read_number(folder + usage_file).value_or(0);
      room = std::min(room, *limit - std::min(*limit, usage - std::min(usage, droppable)));
    }
    if (group.empty()) return room;
    group.erase(std::min(group.rfind('/'), group.size() - 1));
  }
}

SHARDLIB_BODY SHARDLIB_NOINLINE std::uint64_t free_host_memory() {
  auto const kibibytes = read_number("/proc/meminfo", "MemAvailable:");
  std::uint64_t room = kibibytes ? *kibibytes * 1024 : unlimited;
  if (auto const group = read_after("/proc/self/cgroup", ":memory:")) {
    return std::min(room, cgroup_room("/sys/fs/cgroup/memory", *group, "memory.limit_in_bytes",
                                      "memory.usage_in_bytes", "total_"));
  }
  if (auto const group = read_after("/proc/self/cgroup", "0::")) {
    room =
        std::min(room, cgroup_room("/sys/fs/cgroup", *group, "memory.max", "memory.current", ""));
  }
  return room;
}

/// The room under a limit of this process, whose use /proc/self/status gives after `usage`.
inline std::uint64_t room_under(decltype(RLIMIT_AS) resource, char const* usage) {
  rlimit limit{};
  if (::getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return unlimited;
  std::uint64_t const used = read_number("/proc/self/status", usage).value_or(0) * 1024;
  return limit.rlim_cur - std::min<std::uint64_t>(used, limit.rlim_cur);
}

SHARDLIB_BODY std::uint64_t free_process_memory() { return room_under(RLIMIT_DATA, "VmData:"); }

SHARDLIB_BODY void require_host_memory(std::string_view what, std::uint64_t bytes) {
  if (std::uint64_t const free = free_host_memory(); bytes > free) {
    throw out_of_memory(what, "host", bytes, free);
  }
}

SHARDLIB_BODY OutOfMemoryError mapping_refused(std::uint64_t bytes) {
  std::uint64_t const addresses = room_under(RLIMIT_AS, "VmSize:");
  std::uint64_t const data = free_process_memory();
  if (std::min(addresses, data) == unlimited)
    return out_of_memory("a buffer", "host", bytes, free_host_memory());
  return OutOfMemoryError(
      "a buffer needs ", describe_bytes(bytes), " of memory, but ",
      describe_bytes(std::min(addresses, data)), " are free under this process's limit on ",
      data < addresses ? "data. Raise `ulimit -d`" : "address space. Raise `ulimit -v`",
      ", or use a smaller model.");
}

SHARDLIB_BODY void prefault(void* data, std::size_t bytes) {
  auto* const first = static_cast<std::byte volatile*>(data);
  std::size_t const page = page_bytes();
  for (std::size_t at = 0; at < bytes; at += page) first[at] = std::byte{0};
}

SHARDLIB_BODY void* HostAllocator::allocate(std::size_t bytes, NativeStream /*stream*/) {
  if (bytes < huge_page_bytes) return ::operator new(bytes, alignment);
  require_host_memory("a buffer", bytes);
  void* const data =
      ::mmap(nullptr, length(bytes), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) throw mapping_refused(bytes);
  ::madvise(data, bytes, MADV_HUGEPAGE);
  prefault(data, bytes);
  return data;
}

SHARDLIB_BODY void HostAllocator::deallocate(void* data, std::size_t bytes,
                                             NativeStream /*stream*/) noexcept {
  if (bytes < huge_page_bytes) return ::operator delete(data, alignment);
  ::munmap(data, length(bytes));
}

}  // namespace shardlib::detail
