#pragma once

#include <shardlib/tensor/offload_plan.hpp>

#include <cstdint>

namespace shardlib::detail {

SHARDLIB_BODY FloatArray OffloadPlan::Section::of(FloatArray array, Memory memory, ArrayUse use) {
  return {place(array.data, bytes_of(block_size, array.dtype), memory, use), array.dtype};
}

SHARDLIB_BODY BlockCodes OffloadPlan::Section::of(BlockCodes const& codes, Memory memory) {
  if (codes.codec == BlockCodec::none) return codes;
  auto const block_bytes = static_cast<std::size_t>(code_bytes(codes.codec, block_size));
  return {codes.codec,
          static_cast<std::uint8_t*>(place(codes.codes, block_bytes, memory, ArrayUse::update)),
          static_cast<float*>(place(codes.scales, sizeof(float), memory, ArrayUse::update))};
}

SHARDLIB_BODY void* OffloadPlan::Section::place(void* array, std::size_t block_bytes, Memory memory,
                                                ArrayUse use) {
  if (array == nullptr) return nullptr;
  auto const bytes_for = [&](Index elements) {
    return static_cast<std::size_t>(elements) * block_bytes / block_size;
  };
  std::byte* const start = static_cast<std::byte*>(array) + bytes_for(first);
  if (memory != Memory::pinned || plan_->regions_.empty()) return start;
  return plan_->stage(next_region_++, {start, bytes_for(reach_)}, block_bytes, use);
}

SHARDLIB_BODY OffloadPlan::OffloadPlan(std::span<std::byte> both_buffers, std::size_t arrays)
    : buffers_{both_buffers},
      region_bytes_{both_buffers.size() / 2 / arrays / alignment * alignment},
      // A small model's buffers may not hold a block of each of a rule's many arrays.
      regions_(region_bytes_ >= 2 * alignment ? arrays : 0) {}

SHARDLIB_BODY void OffloadPlan::add(Index count, Callback<void(Section&)> take) {
  for (Index first = 0; first < count;) {
    if (room() == 0) {
      chunks_.emplace_back();
      std::ranges::fill(regions_, Region{});
    }
    Section section{*this, {first, first + std::min(room(), count - first)}};
    take(section);
    first += section.count;
  }
}

SHARDLIB_BODY Index OffloadPlan::room() const {
  if (regions_.empty()) return Shape::max_elements;
  // The widest block takes one unit, and aligning it up to another.
  std::size_t const used = std::ranges::max(regions_, {}, &Region::used).used;
  auto const units = static_cast<Index>((region_bytes_ - used) / alignment);
  return std::max<Index>(units - 1, 0) * block_size;
}

SHARDLIB_BODY std::byte* OffloadPlan::stage(std::size_t region, std::span<std::byte> host,
                                            std::size_t block_bytes, ArrayUse use) {
  auto const address = [](std::byte const* at) { return reinterpret_cast<std::uintptr_t>(at); };
  std::vector<Copy>& copies = chunks_.back();
  auto& [used, last_copy] = regions_.at(region);
  std::size_t const buffer = (chunks_.size() - 1) % 2 * (buffers_.size() / 2);
  std::byte* const end = buffers_.data() + buffer + region * region_bytes_ + used;
  std::size_t const gap = (address(host.data()) - address(end)) % alignment;

  Copy* const last = used > 0 ? &copies[last_copy] : nullptr;
  // Padding may go back to the host only if it has come from there.
  bool const goes_on = last != nullptr && last->use == use &&
                       address(last->host) + last->bytes + gap == address(host.data()) &&
                       gap < (use == ArrayUse::overwrite ? 1 : block_bytes);
  if (goes_on) {
    last->bytes += gap + host.size();
  } else {
    last_copy = copies.size();
    copies.push_back({host.data(), end + gap, host.size(), use});
  }
  used += gap + host.size();
  return end + gap;
}

}  // namespace shardlib::detail
