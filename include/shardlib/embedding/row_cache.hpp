#pragma once

#include <shardlib/comm/group.hpp>
#include <shardlib/kernels/row_cache.hpp>
#include <shardlib/storage/mapped_file.hpp>
#include <shardlib/tensor/row_store.hpp>

#include <memory>
#include <span>
#include <vector>

namespace shardlib::detail {

/// All the rows of one of a block's arrays, in a file or in pinned memory.
struct RowHome {
  RowArray rows;
  Allocation memory;
  /// Null for pinned memory.
  MappedFile* file;
};

/// Rows of a block that some call needs, in the placement's memory. They may repeat.
struct WantedRows {
  Index const* rows;
  Index count;
  /// Gets the slot of each.
  Index* places;
  /// They are a lookup's, which the cache's report has yet to count.
  bool is_new_lookup = false;
  bool will_change = false;
  /// The cache's count of changes when `places` was written, if it has been.
  Index found_at = -1;
};

/// Some of a block's rows, with their state, in the placement's memory. It works in the order of
/// the group's side stream, and never communicates. See Note [Row cache].
template <class Place>
class RowCache {
 public:
  /// Of a block with so many `rows`. It has no array until the first `add`.
  RowCache(Group<Place> const& group, Index rows, Index slots);
  RowCache(RowCache const&) = delete;
  RowCache& operator=(RowCache const&) = delete;
  ~RowCache();

  /// What it will take of the placement's memory, for rows of so many bytes.
  [[nodiscard]] static std::size_t bytes_for(Index rows, Index slots, std::size_t row_bytes);

  /// @{
  /// Its rows have one more array from now on, or one less. The host waits for the side stream.
  void add(RowHome home);
  void remove(void const* home) noexcept;
  /// @}

  /// Brings the rows in and finds their places, unless those are still right. It grows if it must.
  void fetch(WantedRows& wanted);
  /// The same, but it leaves the rows for a later `fetch` if it would have to grow. It uses neither
  /// the group nor its allocator, so on a CPU another thread may run it.
  bool try_fetch(WantedRows& wanted, StreamRef<Place> stream);

  /// Sends the changed rows home, and forgets all.
  void vacate();

  [[nodiscard]] std::span<RowHome const> homes() const { return homes_; }
  /// The cached rows of each array, until it next grows.
  [[nodiscard]] std::span<RowArray const> arrays() const { return arrays_; }
  [[nodiscard]] Index slots() const { return directory_.slots; }
  /// @{
  /// The ids of all lookups, and the rows that those found missing, for which the host waits.
  [[nodiscard]] Index ids() const { return ids_; }
  [[nodiscard]] Index misses() const;
  /// @}

 private:
  static constexpr bool on_gpu = Place::memory == Memory::device;

  /// Starts again, empty and with so many slots. If that fails, it has none.
  void resize(Index slots);
  /// The slots that the present call needs, or a bound on that. Its rows have been marked.
  [[nodiscard]] Index slots_needed(Index count) const;
  /// Carries out the directory's swaps, of which there are at most `count`.
  void swap_rows(Index count, StreamRef<Place> stream);

  Group<Place> group_;
  StreamRef<Place> side_;
  Index rows_;
  std::vector<RowHome> homes_;
  /// The slots of each home's array.
  std::vector<RowArray> arrays_;
  Buffer<std::int32_t, Place> slot_of_;
  Buffer<CacheCounters, Place> counters_;
  /// All that has an element for each slot.
  std::vector<Allocation> by_slot_;
  CacheDirectory directory_{};
  std::uint32_t calls_ = 0;
  /// Grows whenever a row may have left its slot.
  Index changes_ = 0;
  bool is_vacant_ = true;
  Index ids_ = 0;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/embedding/row_cache.ipp>
#endif
