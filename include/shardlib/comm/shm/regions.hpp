#pragma once

#include <shardlib/comm/shm/counter.hpp>
#include <shardlib/comm/shm/mapping.hpp>
#include <shardlib/comm/transport.hpp>
#include <shardlib/device/host_memory.hpp>

#include <algorithm>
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
  Allocation add(std::shared_ptr<Mapping> mapping, std::size_t bytes) {
    forget_released();
    auto const region =
        std::make_shared<Region>(std::move(mapping), ++last_number_, stride(bytes) * ranks_);
    by_number_[region->number] = region;
    by_address_[region->data()] = region.get();
    std::byte* const own = region->data() + stride(bytes) * rank_;
    prefault(own, bytes);
    // A peer may read this buffer for as long as it holds its own, so the last rank frees them all.
    return {own, [region, ranks = ranks_](void* /*own*/) {
              region->released_here = true;
              if (++region->releases() == ranks) region->mapping->discard();
            }};
  }

  [[nodiscard]] std::optional<Location> locate(Outgoing piece) const {
    auto const* const first = static_cast<std::byte const*>(piece.data);
    auto const after = by_address_.upper_bound(first);
    if (after == by_address_.begin()) return std::nullopt;
    Region const& region = *std::prev(after)->second;
    auto const offset =
        reinterpret_cast<std::uintptr_t>(first) - reinterpret_cast<std::uintptr_t>(region.data());
    if (offset + piece.bytes > region.bytes) return std::nullopt;
    return Location{region.number, offset};
  }

  [[nodiscard]] std::byte* address(Location location) const {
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

  void forget_released() {
    if (by_number_.size() < next_sweep_) return;
    std::erase_if(by_number_, [&](auto const& entry) {
      Region const& region = *entry.second;
      if (!region.released_here || region.releases() % ranks_ != 0) return false;
      by_address_.erase(region.data());
      return true;
    });
    next_sweep_ = by_number_.size() + by_number_.size() / 8;  // keeps many allocations linear
  }

  std::size_t rank_;
  std::size_t ranks_;
  std::uint64_t last_number_ = 0;
  std::size_t next_sweep_ = 0;
  std::map<std::uint64_t, std::shared_ptr<Region>> by_number_;
  std::map<std::byte const*, Region const*> by_address_;
};

}  // namespace shardlib::detail
