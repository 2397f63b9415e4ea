#pragma once

#include <shardlib/core/hash.hpp>
#include <shardlib/device/ragged.hpp>
#include <shardlib/embedding/id_counts.hpp>

#include <cstdint>
#include <utility>

// Note [Open ids]
// Each block of an open table has a map in the placement's memory: a hash table that finds an id's
// row, and a queue of the rows in the order of their last use. A lookup takes its rows out of the
// queue and appends them again, so no kernel's work grows with the table. That leaves holes in the
// queue, and an eviction leaves a stale slot in the hash table. Both are built anew whenever the
// queue reaches its end, which takes as many ids as the block has rows.
//
// Rows of one lookup queue in the order of `order_key`. So all the blocks' queues are sorted by one
// key, `Age`, and the table can evict its oldest rows whichever ranks have them.

namespace shardlib::detail {

/// A row of a block, or a place in its queue.
using MapIndex = std::int32_t;
inline constexpr MapIndex vacant = -1;

/// Distinct ids have distinct keys. They are unrelated to the hash that names an id's block.
SHARDLIB_INLINE std::uint64_t order_key(Index id) {
  return mix(0x6a09e667f3bcc908U, static_cast<std::uint64_t>(id));
}

/// The least is evicted first.
struct Age {
  Index last_use;
  std::uint64_t key;

  SHARDLIB_HOST_DEVICE friend bool operator<(Age const& a, Age const& b) {
    return a.last_use < b.last_use || (a.last_use == b.last_use && a.key < b.key);
  }
};

// These two serve `for_each`, which has just one thread on a host.

SHARDLIB_INLINE void add_atomically(MapIndex& total, Index amount) {
#ifdef __CUDA_ARCH__
  atomicAdd(&total, static_cast<MapIndex>(amount));
#else
  total += static_cast<MapIndex>(amount);
#endif
}

SHARDLIB_INLINE bool take_if_vacant(MapIndex& slot, MapIndex row) {
#ifdef __CUDA_ARCH__
  return atomicCAS(&slot, vacant, row) == vacant;
#else
  return slot == vacant && std::exchange(slot, row) == vacant;
#endif
}

/// Rows with holes between them, under a tree that counts the rows.
struct UseQueue {
  static constexpr Index fan_out = 16;

  MapIndex* rows;
  Index length;
  /// A heap, whose root is left unused. A leaf counts the rows in `fan_out` places.
  MapIndex* counts;
  Index first_leaf;

  [[nodiscard]] SHARDLIB_INLINE Index nodes() const {
    return first_leaf + ceil_div(length, Index{fan_out});
  }

  /// Notes that the leaf of a place has so many more rows.
  SHARDLIB_INLINE void count(Index place, Index change) const {
    for (Index node = first_leaf + place / fan_out; node > 0; node = (node - 1) / fan_out)
      add_atomically(counts[node], change);
  }

  /// The row that has `older` rows before it, which must exist.
  [[nodiscard]] SHARDLIB_INLINE MapIndex row_after(Index older) const {
    Index node = 0;
    while (node < first_leaf) {
      for (node = node * fan_out + 1; older >= counts[node]; ++node) older -= counts[node];
    }
    Index place = (node - first_leaf) * fan_out;
    while (rows[place] == vacant || older-- > 0) ++place;
    return rows[place];
  }

  /// The rows in all earlier leaves.
  [[nodiscard]] SHARDLIB_INLINE Index rows_before(Index leaf) const {
    Index total = 0;
    for (Index node = first_leaf + leaf; node > 0; node = (node - 1) / fan_out) {
      for (Index elder = node - (node - 1) % fan_out; elder < node; ++elder) total += counts[elder];
    }
    return total;
  }

  /// What a node counts if the first `held` places are taken, and no others.
  [[nodiscard]] SHARDLIB_INLINE Index packed_count(Index node, Index held) const {
    Index places = fan_out;
    for (; node < first_leaf; node = node * fan_out + 1) places *= fan_out;
    Index const left = held - (node - first_leaf) * fan_out;
    return left < 0 ? 0 : left < places ? left : places;
  }
};

/// The numbers of one block's map.
struct MapState {
  /// All but `held` are since the host last collected them.
  IdCounts counts;
  /// No id has been evicted that was used later than this.
  Index newest_evicted;
};

/// One block's map, as kernels see it. See Note [Open ids].
struct IdMap {
  /// The rows that ids may have. One more follows them, and stays zero.
  Index usable_rows;
  /// For each row, its id and the number of the lookup that last used it. A row that is given up
  /// keeps both.
  /// @{
  Index* ids;
  Index* last_uses;
  /// @}
  /// For each row, its place in the queue, or `vacant` if it is free.
  MapIndex* places;
  /// A stack.
  MapIndex* free_rows;
  /// Rows, which are probed in turn from where an id's key points.
  MapIndex* slots;
  Index slot_count;
  UseQueue queue;
  MapState* state;

  [[nodiscard]] SHARDLIB_INLINE Index held() const { return state->counts.held; }
  [[nodiscard]] SHARDLIB_INLINE Index free_count() const { return usable_rows - held(); }

  [[nodiscard]] SHARDLIB_INLINE MapIndex find(Index id) const {
    for (Index slot = first_slot(id);; slot = next_slot(slot)) {
      MapIndex const row = slots[slot];
      if (row == vacant || (ids[row] == id && places[row] != vacant)) return row;
    }
  }

  /// Lets `find` reach a row by its id. No `find` may run meanwhile.
  SHARDLIB_INLINE void enter(MapIndex row) const {
    Index slot = first_slot(ids[row]);
    while (!take_if_vacant(slots[slot], row)) slot = next_slot(slot);
  }

  SHARDLIB_INLINE void dequeue(MapIndex row) const {
    queue.rows[places[row]] = vacant;
    queue.count(places[row], -1);
  }

  /// That of the queued row which has `older` rows before it.
  [[nodiscard]] SHARDLIB_INLINE Age age_after(Index older) const {
    MapIndex const row = queue.row_after(older);
    return {last_uses[row], order_key(ids[row])};
  }

 private:
  /// It rises with the key, so a lookup's sorted ids sweep the slots once.
  [[nodiscard]] SHARDLIB_INLINE Index first_slot(Index id) const {
    return static_cast<Index>((order_key(id) >> 32) * static_cast<std::uint64_t>(slot_count) >> 32);
  }
  [[nodiscard]] SHARDLIB_INLINE Index next_slot(Index slot) const {
    return slot + 1 < slot_count ? slot + 1 : 0;
  }
};

/// The passes that build a map's queue and hash table anew. Each has a launch of its own.
struct RebuildMap {
  enum class Pass : std::uint8_t {
    /// For each row: frees it.
    free_rows,
    /// For each leaf: gives its rows the places that they will have without the holes.
    close_holes,
    /// For each slot: empties the slots and the queue, and counts the rows that will be there.
    clear,
    /// For each row: enters it, if it is held.
    fill,
  };

  IdMap map;
  Pass pass;

  [[nodiscard]] Index threads() const {
    if (pass == Pass::close_holes) return map.queue.nodes() - map.queue.first_leaf;
    return pass == Pass::clear ? map.slot_count : map.usable_rows;
  }

  SHARDLIB_HOST_DEVICE void operator()(Index i) const {
    UseQueue const& queue = map.queue;
    if (pass == Pass::free_rows) {
      map.places[i] = vacant;
      map.free_rows[i] = static_cast<MapIndex>(map.usable_rows - 1 - i);
    } else if (pass == Pass::close_holes) {
      close_holes(i);
    } else if (pass == Pass::clear) {
      map.slots[i] = vacant;
      if (i < queue.length) queue.rows[i] = vacant;
      if (i < queue.nodes())
        queue.counts[i] = static_cast<MapIndex>(queue.packed_count(i, map.held()));
    } else if (map.places[i] != vacant) {
      queue.rows[map.places[i]] = static_cast<MapIndex>(i);
      map.enter(static_cast<MapIndex>(i));
    }
  }

 private:
  SHARDLIB_INLINE void close_holes(Index leaf) const {
    UseQueue const& queue = map.queue;
    if (queue.counts[queue.first_leaf + leaf] == 0) return;
    auto next = static_cast<MapIndex>(queue.rows_before(leaf));
    Index const end = (leaf + 1) * UseQueue::fan_out;
    for (Index place = end - UseQueue::fan_out; place < end && place < queue.length; ++place) {
      if (queue.rows[place] != vacant) map.places[queue.rows[place]] = next++;
    }
  }
};

}  // namespace shardlib::detail
