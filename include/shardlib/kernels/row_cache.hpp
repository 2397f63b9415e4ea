#pragma once

#include <shardlib/core/lane_group.hpp>
#include <shardlib/kernels/rows.hpp>

#include <cstdint>

// Note [Row cache]
// Any row of a block may lie in any slot of its cache. A call that needs some rows takes five
// passes, none of which needs the host:
//
//   FindPlaces   reads the slot of each row that is present
//   MarkRows     marks those slots, and lists each other row once
//   ChooseSlots  takes an unmarked slot for each listed row
//   FindPlaces   reads the slots of the rows that were missing
//   SwapRows     sends each taken slot's old row home, if it has changed, and fetches the new one
//
// Slots are chosen by a clock. Each use of a row earns it a credit, and a hand goes round the
// slots, taking a credit from each that has one and the first that has none. A row that is used
// once thus leaves before those that are used often. On a GPU the choice depends on the order of
// threads, but no value does.

namespace shardlib::detail {

// Only a GPU runs the calls of a `for_each` at once, so the host needs no atomic operations.

/// Replaces `expected` with `wanted`, and says whether this thread did.
template <class Word>
SHARDLIB_INLINE bool replace_word(Word& word, [[maybe_unused]] Word expected, Word wanted) {
#ifdef __CUDA_ARCH__
  return atomicCAS(&word, expected, wanted) == expected;
#else
  word = wanted;
  return true;
#endif
}

/// Returns the counter and advances it. After `last` comes 0.
SHARDLIB_INLINE std::uint32_t count_up_to(std::uint32_t& counter, std::uint32_t last) {
#ifdef __CUDA_ARCH__
  return atomicInc(&counter, last);
#else
  std::uint32_t const old = counter;
  counter = old == last ? 0 : old + 1;
  return old;
#endif
}

/// A slot's mark has the number of the last call that needed its row, above these bits.
struct SlotMark {
  static constexpr std::uint32_t credits = 7;
  static constexpr std::uint32_t changed = 8;
  static constexpr int call_shift = 4;
  static constexpr std::uint32_t last_call = ~std::uint32_t{0} >> call_shift;
};

/// The row that leaves a slot for its home, and the one that comes. Either may be `no_row`.
struct RowSwap {
  Index leaving;
  Index coming;
  Index slot;
};

struct CacheCounters {
  /// The rows that the present call has found missing.
  std::uint32_t missing;
  std::uint32_t hand;
  /// The rows that all lookups have found missing.
  Index misses;
};

/// Which row is in which slot. Both maps count from 1, so that zeros are an empty cache.
struct CacheDirectory {
  /// For each row of the block. A call claims a missing row by writing minus its own number.
  std::int32_t* slot_of;
  /// These three have an element for each slot.
  Index* row_of;
  std::uint32_t* marks;
  RowSwap* swaps;
  CacheCounters* counters;
  std::uint32_t slots;

  /// Takes a slot's row out of the directory, and returns it if it must be sent home.
  [[nodiscard]] SHARDLIB_INLINE Index evict(Index slot, std::uint32_t mark) const {
    Index const row = row_of[slot] - 1;
    if (row != no_row) slot_of[row] = 0;
    return (mark & SlotMark::changed) != 0 ? row : no_row;
  }
};

/// One call's use of the cache.
struct CacheCall {
  std::uint32_t number;
  /// Its rows are a lookup's, and have not been counted yet.
  bool is_new_lookup;
  bool changes_rows;

  [[nodiscard]] SHARDLIB_INLINE std::uint32_t mark() const {
    return number << SlotMark::call_shift | (changes_rows ? SlotMark::changed : 0);
  }
};

SHARDLIB_INLINE void prefetch_word(void const* word) { prefetch<CacheLevel::first>(word, 1); }

/// Picks what to prefetch with no branch, which a CPU could not predict.
SHARDLIB_INLINE Index ones_if_missing(Index place) { return place >> 63; }

/// A missing row gets a negative place. The first pass has no branch on that, so that a CPU keeps
/// many loads in flight.
struct FindPlaces {
  std::int32_t const* slot_of;
  Index const* rows;
  Index* places;
  Index count;
  bool only_missing;

  SHARDLIB_INLINE void operator()(Index i) const {
    if (Index const ahead = i + lookahead; ahead < count)
      prefetch_word(slot_of + (rows[ahead] & (only_missing ? ones_if_missing(places[ahead]) : -1)));
    Index const old = only_missing ? places[i] : no_row;
    Index const is_sought = ones_if_missing(old) & ~ones_if_missing(rows[i]);
    places[i] = (old & ~is_sought) | ((slot_of[rows[i] & is_sought] - 1) & is_sought);
  }

 private:
  static constexpr Index lookahead = 96;
};

struct MarkRows {
  CacheDirectory cache;
  CacheCall call;
  Index const* rows;
  Index const* places;
  Index count;

  SHARDLIB_INLINE void operator()(Index i) const {
    if (Index const ahead = i + lookahead; ahead < count) {
      prefetch_word(cache.marks + (places[ahead] & ~ones_if_missing(places[ahead])));
      prefetch_word(cache.slot_of + (rows[ahead] & ones_if_missing(places[ahead])));
    }
    if (Index const slot = places[i]; slot >= 0) {
      // Threads that meet here may lose a credit, but they agree on the other bits.
      std::uint32_t const kept = cache.marks[slot] & (SlotMark::changed | SlotMark::credits);
      bool const has_room = (kept & SlotMark::credits) != SlotMark::credits;
      cache.marks[slot] = call.mark() | (kept + (call.is_new_lookup & has_room));
      return;
    }
    Index const row = rows[i];
    if (row == no_row) return;
    std::int32_t const entry = cache.slot_of[row];
    auto const claim = -static_cast<std::int32_t>(call.number);
    if (entry == claim || !replace_word(cache.slot_of[row], entry, claim)) return;
    std::uint32_t const at = count_up_to(cache.counters->missing, ~std::uint32_t{0});
    if (at < cache.slots) cache.swaps[at].coming = row;
  }

 private:
  static constexpr Index lookahead = 48;
};

/// @pre The call needs no more rows than there are slots.
struct ChooseSlots {
  CacheDirectory cache;
  CacheCall call;

  SHARDLIB_INLINE void operator()(Index i) const {
    if (i >= cache.counters->missing) return;
    if (i == 0 && call.is_new_lookup) cache.counters->misses += cache.counters->missing;
    while (true) {
      std::uint32_t const slot = count_up_to(cache.counters->hand, cache.slots - 1);
      std::uint32_t const mark = *static_cast<std::uint32_t const volatile*>(cache.marks + slot);
      // One branch on all of this is easier for a CPU to predict than two.
      bool const is_idle = mark >> SlotMark::call_shift != call.number;
      if (!is_idle | ((mark & SlotMark::credits) != 0)) {
        replace_word(cache.marks[slot], mark, mark - is_idle);
        continue;
      }
      if (!replace_word(cache.marks[slot], mark, call.mark())) continue;
      RowSwap& swap = cache.swaps[i];
      swap = {cache.evict(slot, mark), swap.coming, slot};
      cache.row_of[slot] = swap.coming + 1;
      cache.slot_of[swap.coming] = static_cast<std::int32_t>(slot + 1);
      return;
    }
  }
};

/// Frees every slot, and lists a swap for each.
struct VacateSlots {
  CacheDirectory cache;

  SHARDLIB_INLINE void operator()(Index slot) const {
    if (slot == 0) cache.counters->missing = cache.slots;
    cache.swaps[slot] = {cache.evict(slot, cache.marks[slot]), no_row, slot};
    cache.row_of[slot] = 0;
    cache.marks[slot] = 0;
  }
};

/// Carries the listed swaps out on one array, from number `first` on. It moves bits, not values.
struct SwapRows {
  std::byte* home;
  std::byte* cached;
  Index row_bytes;
  RowSwap const* swaps;
  std::uint32_t const* count;
  Index first;

  [[nodiscard]] SHARDLIB_INLINE bool is_aligned() const { return row_bytes % access_bytes == 0; }
  [[nodiscard]] Index row_width() const { return row_bytes / Index{sizeof(float)}; }

  template <class Pack>
  SHARDLIB_INLINE void row(Index i) const {
    Index const at = first + i;
    if (at >= *count) return;
    if (at + lookahead < *count) prefetch_rows(swaps[at + lookahead]);
    if constexpr (!is_gpu_pack<Pack>) {
      if (row_bytes % 64 == 0) return move<Pack, 64>(swaps[at]);
    }
    if (is_aligned()) return move<Pack, access_bytes>(swaps[at]);
    if (row_bytes % 4 == 0) return move<Pack, 4>(swaps[at]);
    move<Pack, 2>(swaps[at]);
  }

 private:
  static constexpr Index lookahead = 24;

  template <int Bytes>
  struct alignas(Bytes) [[gnu::may_alias]] Unit {
    std::uint16_t bits[Bytes / 2];
  };

  SHARDLIB_INLINE void prefetch_rows(RowSwap const& swap) const {
    Index const bytes = row_bytes < 1024 ? row_bytes : 1024;
    if (swap.leaving != no_row) prefetch<CacheLevel::first>(home + swap.leaving * row_bytes, bytes);
    if (swap.coming != no_row) prefetch<CacheLevel::first>(home + swap.coming * row_bytes, bytes);
    prefetch<CacheLevel::first>(cached + swap.slot * row_bytes, bytes);
  }

  template <class Pack, int Bytes>
  SHARDLIB_INLINE void move(RowSwap const swap) const {
    Index const units = row_bytes / Bytes;
    auto* const rows = reinterpret_cast<Unit<Bytes>*>(home);
    auto* const slot = reinterpret_cast<Unit<Bytes>*>(cached) + swap.slot * units;
    ThreadsOf<Pack>::each_lane([&](int lane) SHARDLIB_INLINE_LAMBDA {
      SHARDLIB_NO_UNROLL
      for (Index k = lane; k < units; k += ThreadsOf<Pack>::size()) {
        if (swap.leaving != no_row) rows[swap.leaving * units + k] = slot[k];
        if (swap.coming != no_row) slot[k] = rows[swap.coming * units + k];
      }
    });
  }
};

}  // namespace shardlib::detail
