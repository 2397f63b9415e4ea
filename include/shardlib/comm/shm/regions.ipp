#pragma once

#include <shardlib/comm/shm/regions.hpp>
#include <shardlib/device/host_memory.hpp>

#include <algorithm>

namespace shardlib::detail {

SHARDLIB_BODY Allocation Regions::add(std::shared_ptr<Mapping> mapping, std::size_t bytes) {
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

SHARDLIB_BODY std::optional<Regions::Location> Regions::locate(Outgoing piece) const {
  auto const* const first = static_cast<std::byte const*>(piece.data);
  auto const after = by_address_.upper_bound(first);
  if (after == by_address_.begin()) return std::nullopt;
  Region const& region = *std::prev(after)->second;
  auto const offset =
      reinterpret_cast<std::uintptr_t>(first) - reinterpret_cast<std::uintptr_t>(region.data());
  if (offset + piece.bytes > region.bytes) return std::nullopt;
  return Location{region.number, offset};
}

SHARDLIB_BODY void Regions::forget_released() {
  if (by_number_.size() < next_sweep_) return;
  std::erase_if(by_number_, [&](auto const& entry) {
    Region const& region = *entry.second;
    if (!region.released_here || region.releases() % ranks_ != 0) return false;
    by_address_.erase(region.data());
    return true;
  });
  next_sweep_ = by_number_.size() + by_number_.size() / 8;  // keeps many allocations linear
}

}  // namespace shardlib::detail
