#pragma once

#include <shardlib/comm/group.hpp>
#include <shardlib/fsdp/plan.hpp>

#include <span>
#include <string_view>
#include <vector>

namespace shardlib::detail {

/// Whole-unit buffers that units take turns in. Each unit always gets the same one, so an address
/// saved in forward is good in backward.
template <class Place>
class BufferPool {
 public:
  static constexpr std::size_t no_unit = ~std::size_t{0};

  struct Slot {
    Buffer<std::byte, Place> memory;
    /// The size of `memory`, unless that has been freed.
    Index bytes = 0;
    /// The unit whose data it holds.
    std::size_t unit = no_unit;
    /// How many acquires of that unit have not been released.
    int holds = 0;
    /// Marks the end of the last collective that used the memory.
    typename Place::Event communicated;
  };

  /// Collective. Without `with_memory` the pool only keeps the books, so that an engine meets the
  /// same rules on every transport. `role` names the pool in errors.
  BufferPool(Group<Place> const& group, ShardingPlan const& plan, PoolPlan const& pool, DType dtype,
             std::string_view role, bool with_memory)
      : group_{group},
        layouts_{plan.units},
        buffer_of_{pool.buffer_of},
        role_{role},
        slots_(pool.sizes.size()) {
    for (std::size_t i = 0; with_memory && i < slots_.size(); ++i) {
      slots_[i].bytes = static_cast<Index>(bytes_of(pool.sizes[i], dtype));
      allocate(slots_[i]);
    }
  }

  Slot& slot(std::size_t unit) { return slots_[buffer_of_[unit]]; }

  /// A unit's buffer. It is collective if the memory has been freed, and must be allocated again.
  void* memory_for(std::size_t unit) {
    allocate(slot(unit));
    return slot(unit).memory.data();
  }

  /// The bytes that are allocated now.
  [[nodiscard]] std::size_t bytes() const {
    std::size_t sum = 0;
    for (Slot const& each : slots_) sum += each.memory.bytes();
    return sum;
  }

  /// Whether no two units share a buffer.
  [[nodiscard]] bool is_roomy() const { return slots_.size() == buffer_of_.size(); }

  [[nodiscard]] bool is_any_held() const {
    return std::ranges::any_of(slots_, [](Slot const& slot) { return slot.holds > 0; });
  }

  [[nodiscard]] bool is_held(std::size_t unit) {
    return slot(unit).unit == unit && slot(unit).holds > 0;
  }
  /// Whether another unit holds this one's buffer.
  [[nodiscard]] bool is_blocked(std::size_t unit) {
    return slot(unit).unit != unit && slot(unit).holds > 0;
  }

  void require_unblocked(std::size_t unit) {
    if (!is_blocked(unit)) return;
    throw UsageError("units ", name(slot(unit).unit), " and ", name(unit), " share a ", role_,
                     " buffer, and cannot both be live. Let go of the first, or raise "
                     "limit_all_gathers.");
  }

  void require_held(std::size_t unit, std::string_view call) {
    if (is_held(unit)) return;
    throw UsageError(call, ": unit ", name(unit), " does not hold its ", role_,
                     " buffer. Pair each acquire with one such call.");
  }

  void require_none_held(std::string_view call) const {
    for (Slot const& slot : slots_) {
      if (slot.holds == 0) continue;
      throw UsageError(call, ": unit ", name(slot.unit), " still holds its ", role_,
                       " buffer. Call `release` and `finish_backward` for it first.");
    }
  }

  /// @pre None is held.
  void forget_contents() {
    for (Slot& slot : slots_) slot.unit = no_unit;
  }

  /// Frees the buffers, in the order of the group's stream.
  /// @pre None is held.
  void free_memory() {
    forget_contents();
    for (Slot& slot : slots_) slot.memory = {};
  }

 private:
  void allocate(Slot& slot) const {
    if (slot.memory.size() != slot.bytes)
      slot.memory = group_.template allocate_symmetric<std::byte>(slot.bytes);
  }

  [[nodiscard]] std::string name(std::size_t unit) const { return quote(layouts_[unit].name()); }

  Group<Place> group_;
  std::span<UnitLayout const> layouts_;
  std::span<std::size_t const> buffer_of_;
  std::string_view role_;
  std::vector<Slot> slots_;
};

}  // namespace shardlib::detail
