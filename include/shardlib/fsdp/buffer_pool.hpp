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

  /// The memory of one class of tensors.
  struct Room {
    Buffer<std::byte, Place> memory;
    /// The size of `memory`, unless that has been freed.
    Index bytes = 0;
  };

  struct Slot {
    std::vector<Room> rooms;
    /// The unit whose data it holds.
    std::size_t unit = no_unit;
    /// How many acquires of that unit have not been released.
    int holds = 0;
    /// Marks the end of the last collective that used the memory.
    typename Place::Event communicated;
  };

  /// It has no memory until classes are added. `role` names the pool in errors.
  BufferPool(ShardingPlan const& plan, PoolPlan const& pool, std::string_view role)
      : plan_{plan}, buffer_of_{pool.buffer_of}, role_{role}, slots_(pool.sizes.size()) {}

  /// Collective. Gives each slot a room, with so many bytes for each element that `pool` counts.
  /// With none the pool only keeps the books, so that an engine meets the same rules on every
  /// transport.
  void add_class(Group<Place> const& group, PoolPlan const& pool, std::size_t element_bytes) {
    groups_.push_back(group);
    for (std::size_t i = 0; i < slots_.size(); ++i) {
      slots_[i].rooms.push_back({{}, pool.sizes[i] * static_cast<Index>(element_bytes)});
      allocate(slots_[i].rooms.back(), group);
    }
  }

  Slot& slot(std::size_t unit) { return slots_[buffer_of_[unit]]; }

  /// A unit's buffer for a class. It is collective if the memory has been freed, and must be
  /// allocated again.
  void* memory_for(std::size_t unit, std::size_t of_class) {
    Room& room = slot(unit).rooms[of_class];
    allocate(room, groups_[of_class]);
    return room.memory.data();
  }

  /// The bytes that are allocated now.
  [[nodiscard]] std::size_t bytes() const {
    std::size_t sum = 0;
    for (Slot const& each : slots_) {
      for (Room const& room : each.rooms) sum += room.memory.bytes();
    }
    return sum;
  }

  /// Whether no two units share a buffer.
  [[nodiscard]] bool is_roomy() const {
    return std::ssize(slots_) == std::ranges::count(plan_.is_own, true);
  }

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
    for (Slot& slot : slots_) {
      for (Room& room : slot.rooms) room.memory = {};
    }
  }

 private:
  static void allocate(Room& room, Group<Place> const& group) {
    if (room.memory.size() != room.bytes)
      room.memory = group.template allocate_symmetric<std::byte>(room.bytes);
  }

  [[nodiscard]] std::string name(std::size_t unit) const { return quote(plan_.units[unit].name()); }

  ShardingPlan const& plan_;
  std::vector<Group<Place>> groups_;
  std::span<std::size_t const> buffer_of_;
  std::string_view role_;
  std::vector<Slot> slots_;
};

}  // namespace shardlib::detail
