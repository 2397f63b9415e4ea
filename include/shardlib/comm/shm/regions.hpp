#pragma once

#include <shardlib/comm/shm/counter.hpp>
#include <shardlib/comm/shm/mapping.hpp>
#include <shardlib/comm/transport.hpp>

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <utility>

namespace shardlib::detail {

/// The memory that a group has allocated: a region a call, holding every rank's buffer side by
/// side. Ranks see a region at different addresses, but number their regions alike.
class Regions {
 public:
  /// Where a peer finds some bytes. No region has the number zero.
  struct Location {
    std::uint64_t region;
    std::uint64_t offset;
  };

  Regions(int rank, int ranks)
      : rank_{static_cast<std::size_t>(rank)}, ranks_{static_cast<std::size_t>(ranks)} {}

  /// The size of the mapping for buffers of `bytes`.
  [[nodiscard]] std::size_t mapping_bytes(std::size_t bytes) const {
    return stride(bytes) * ranks_ + line_bytes;
  }

  /// Takes a fresh mapping and returns this rank's buffer in it.
  Allocation add(std::shared_ptr<Mapping> mapping, std::size_t bytes);
  [[nodiscard]] std::optional<Location> locate(Outgoing piece) const;

  [[nodiscard]] std::byte const* address(Location location) const {
    return by_number_.at(location.region)->data() + location.offset;
  }

 private:
  struct Region {
    Region(std::shared_ptr<Mapping> pages, std::uint64_t id, std::size_t size)
        : mapping{std::move(pages)}, number{id}, bytes{size} {}

    [[nodiscard]] std::byte* data() const { return mapping->data(); }
    /// How many ranks have let go. It follows the buffers, and `discard` zeroes it.
    [[nodiscard]] std::atomic<std::size_t>& releases() const {
      return *reinterpret_cast<std::atomic<std::size_t>*>(data() + bytes);
    }

    std::shared_ptr<Mapping> mapping;
    std::uint64_t number;
    std::size_t bytes;
    std::atomic<bool> released_here = false;
  };

  static std::size_t stride(std::size_t bytes) { return round_up<std::size_t>(bytes, 64); }

  void forget_released();

  std::size_t rank_;
  std::size_t ranks_;
  std::uint64_t last_number_ = 0;
  std::size_t next_sweep_ = 0;
  std::map<std::uint64_t, std::shared_ptr<Region>> by_number_;
  std::map<std::byte const*, Region const*> by_address_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/shm/regions.ipp>
#endif
