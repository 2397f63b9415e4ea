#pragma once

#include <cstddef>
#include <deque>
#include <map>
#include <span>
#include <string>

namespace cuda_double {

/// Fills memory with 0xFF, which is a NaN in every floating-point type.
void poison(void* data, std::size_t bytes);

struct Block {
  enum class Origin { device, pool, nccl, pinned };

  std::byte* data = nullptr;
  std::size_t bytes = 0;
  std::size_t footprint = 0;  ///< With the poisoned margin that shows an overrun.
  Origin origin = Origin::device;
  int device = 0;
  bool owned = true;   ///< As the host sees it: no free has been called.
  bool usable = true;  ///< As the streams see it: the allocation has run, and the free has not.

  [[nodiscard]] bool on_device() const { return origin != Origin::pinned; }
};

/// Device and pinned memory. Device memory is one mapping, so one `mprotect` hides all of it.
class Memory {
 public:
  Memory();

  void set_capacity(std::size_t bytes) { capacity_ = bytes; }
  [[nodiscard]] std::size_t capacity() const { return capacity_; }
  [[nodiscard]] std::size_t live_bytes() const { return live_bytes_; }
  [[nodiscard]] std::size_t free_bytes() const;
  /// The part of those that the pool keeps, and the driver does not count as free.
  [[nodiscard]] std::size_t pooled_bytes() const { return pooled_bytes_; }
  void trim_pool() { pooled_bytes_ = 0; }

  /// Null when memory has run out. The block stays at its address until it is released.
  Block* allocate(std::size_t bytes, Block::Origin origin, int device);
  /// The host's half of a free, which returns the capacity.
  void disown(Block& block);
  /// The stream's half, which ends the contents.
  void release(Block& block);

  /// The block that the host owns and that holds the whole range, or null.
  [[nodiscard]] Block* find(void const* data, std::size_t bytes = 1);
  [[nodiscard]] bool is_device_address(void const* data) const;
  [[nodiscard]] std::span<std::byte const> device_addresses() const;

  /// Opens device memory, which faults at all other times, until the host has control again.
  void expose();
  void hide();

  /// Opens device memory for the running operation; faults the device if the range is not usable.
  [[nodiscard]] bool access(void const* data, std::size_t bytes, char const* operation);

  /// Kernels are opaque, so their writes to freed memory show only as damaged poison.
  void audit_recently_freed();
  void audit_all_freed();

  /// As on a GPU, an illegal access is final.
  [[nodiscard]] bool faulted() const { return faulted_; }

 private:
  Block* containing(void const* data, std::size_t bytes);
  Block* place_on_device(std::size_t footprint);
  void audit(Block const& freed);
  void fault(std::string const& message);

  std::byte* arena_ = nullptr;
  std::size_t arena_used_ = 0;
  std::size_t exposed_bytes_ = 0;
  std::size_t capacity_ = std::size_t{4} << 30;
  std::size_t live_bytes_ = 0;
  std::size_t pooled_bytes_ = 0;
  bool faulted_ = false;

  std::map<void const*, Block> blocks_;
  std::deque<Block*> quarantine_;  // Freed, and kept from reuse so that stale pointers see poison.
  std::size_t quarantined_bytes_ = 0;
  std::size_t unaudited_ = 0;
  std::multimap<std::size_t, Block*> spare_by_footprint_;
};

}  // namespace cuda_double
