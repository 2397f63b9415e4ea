#pragma once

#include <shardlib/core/access.hpp>
#include <shardlib/core/vector_lanes.hpp>
#include <shardlib/device/cpu_loops.hpp>
#include <shardlib/device/host_memory.hpp>
#include <shardlib/device/placement.hpp>

#include <cstring>
#include <memory>
#include <string_view>

namespace shardlib {
namespace detail {

/// A copy of this size evicts its own start from the cache, so it loses nothing by going around it.
inline constexpr std::size_t uncached_copy_bytes = std::size_t{16} << 20;

/// As `memcpy`. A large copy uses non-temporal stores, which do not read the lines that they
/// overwrite. glibc does so only past a share of the whole socket's cache, which in a virtual
/// machine can be hundreds of megabytes.
void copy_host_bytes(void* to, void const* from, std::size_t bytes);

/// Copies disjoint rows with non-temporal stores. They are visible to others when it returns.
void copy_rows_uncached(RowCopy const& copy);

}  // namespace detail

/// Host memory, and kernels on the calling thread. A CPU stream runs its work before the call
/// returns, so its events have nothing to do and cost nothing.
struct Cpu {
  static constexpr Memory memory = Memory::host;  ///< Pageable.

  class Event;

  /// Holds no work, only the choice of an instruction set and of threads. Any thread may use it.
  class StreamRef {
   public:
    using Place = Cpu;  ///< Lets a function find the placement from a stream.

    StreamRef() = default;

    /// A stream whose kernels keep to one instruction set.
    /// @throws UsageError if the processor lacks it.
    explicit StreamRef(Simd simd);

    /// `best_simd()`, unless another was asked for.
    [[nodiscard]] Simd simd() const { return simd_; }
    /// Always null.
    [[nodiscard]] NativeStream native() const { return nullptr; }
    /// @{
    /// Returns at once, because all earlier work is done.
    void wait(Event const& /*event*/) const {}
    void synchronize() const {}
    /// @}

   private:
    friend struct detail::Access;
    friend struct detail::CpuLoops;

    explicit StreamRef(detail::Team& team) : team_{&team} {}
    [[nodiscard]] detail::Team* team() const { return team_; }

    Simd simd_ = best_simd();
    detail::Team* team_ = nullptr;
  };

  /// There is nothing to own.
  using Stream = StreamRef;

  /// Has no state. It lets one piece of code serve every placement.
  class Event {
   public:
    /// Does nothing.
    void record(StreamRef /*stream*/) {}
  };

  /// A stream whose work goes ahead of other streams', for communication.
  static Stream urgent_stream() { return {}; }

  /// Aligns to 64 bytes and frees at once. It checks a large request against `free_memory`, and
  /// faults its pages in.
  static std::shared_ptr<Allocator> default_allocator();

  /// Bytes that this host, or this container, can still give without swapping.
  static std::uint64_t free_memory() { return detail::free_host_memory(); }

  /// Copies between this placement and itself or the host. The ranges are equal or disjoint.
  /// Ordinary host memory has been read or written by the time this returns.
  static void copy(void* to, void const* from, std::size_t bytes, StreamRef /*stream*/) {
    if (bytes > 0 && to != from) detail::copy_host_bytes(to, from, bytes);
  }

  /// The same, for disjoint rows.
  static void copy_rows(RowCopy const& copy, StreamRef /*stream*/);

  /// Done by the time this returns.
  static void zero(void* data, std::size_t bytes, StreamRef /*stream*/) {
    if (bytes > 0) std::memset(data, 0, bytes);
  }

  /// Throws unless kernels can reach `data`, which the error calls `what`.
  static void require_accessible(void const* data, std::string_view what);
};

template <>
struct detail::Loops<Cpu> : detail::CpuLoops {};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/device/cpu.ipp>
#endif
