#pragma once

#include <shardlib/embedding/open/admission.hpp>

// Note [Finding the oldest rows]
// All ranks first learn how many rows the table must evict. Each block's share is a prefix of its
// queue, whose end lies in a window. In a round, every block shows the others evenly spaced samples
// of its window. They place each of its own samples in the merged order to within one space of each
// other block, which leaves the windows less than 3 / `round_samples` of their total length. The
// last round shows every row that is left. So the choice is exact, and the host need not wait.

namespace shardlib::detail {

inline constexpr Index round_samples = 256;

/// The rounds that settle windows of at most `longest` rows in each of so many blocks.
constexpr int rounds_to_settle(Index longest, Index blocks) {
  if (blocks == 1 || longest == 0) return 0;
  int rounds = 1;
  for (Index total = longest * blocks; longest > round_samples && total > round_samples; ++rounds)
    total = 3 * (total / round_samples) + 1;
  return rounds;
}

/// What all ranks have said of each table, rank by rank.
template <class T>
struct FromAllRanks {
  T* data;
  int ranks;
  int own_rank;
  Index tables;

  [[nodiscard]] SHARDLIB_INLINE T& of(int rank, Index table) const {
    return data[rank * tables + table];
  }
};

/// Finds how many rows the table evicts, and opens the windows. A thread takes a block.
struct PlanEvictions {
  BlockBatch const* batches;
  FromAllRanks<BlockDemand> demands;

  SHARDLIB_HOST_DEVICE void operator()(Index block) const {
    BlockBatch const& batch = batches[block];
    auto const overflow = [&](BlockDemand const& demand) {
      Index const wanted = demand.held + demand.unknown;
      return wanted > batch.block_limit ? wanted - batch.block_limit : 0;
    };
    Index excess = -batch.table_limit;
    Index forced = 0;
    for (int rank = 0; rank < demands.ranks; ++rank) {
      excess += demands.of(rank, block).held + demands.of(rank, block).unknown;
      forced += overflow(demands.of(rank, block));
    }
    BatchState& state = *batch.state;
    state.all_evicted = excess > forced ? excess : forced;
    Index const least = overflow(demands.of(demands.own_rank, block));
    Index const most = least + state.all_evicted - forced;
    Index const queued = batch.map.held() - (state.distinct - state.unknown);
    state.least_evicted = static_cast<MapIndex>(least);
    state.most_evicted = static_cast<MapIndex>(most < queued ? most : queued);
  }
};

/// What a block shows in a round. It cuts the window into even runs, and has the last age of each.
struct WindowSamples {
  Index start;
  Index length;
  Age ages[round_samples];

  [[nodiscard]] SHARDLIB_INLINE Index spacing() const {
    return ceil_div(length, Index{round_samples});
  }
  [[nodiscard]] SHARDLIB_INLINE Index count() const {
    return length == 0 ? 0 : ceil_div(length, spacing());
  }
  /// The rows in the first so many runs.
  [[nodiscard]] SHARDLIB_INLINE Index rows_in(Index runs) const {
    return runs * spacing() < length ? runs * spacing() : length;
  }
};

/// A thread takes a sample of a block.
struct SampleWindows {
  BlockBatch const* batches;
  WindowSamples* shown;

  SHARDLIB_HOST_DEVICE void operator()(Index thread) const {
    BlockBatch const& batch = batches[thread / round_samples];
    WindowSamples& own = shown[thread / round_samples];
    Index const k = thread % round_samples;
    Index const start = batch.state->least_evicted;
    Index const length = batch.state->most_evicted - start;
    if (k == 0) {
      own.start = start;
      own.length = length;
    }
    Index const spacing = ceil_div(length, Index{round_samples});
    if (k * spacing >= length) return;
    Index const end = (k + 1) * spacing < length ? (k + 1) * spacing : length;
    own.ages[k] = batch.map.age_after(start + end - 1);
  }
};

/// A thread takes a sample of a block. If that surely goes, so does its run. If it surely stays, so
/// do the rows up to the next sample.
struct NarrowWindows {
  BlockBatch const* batches;
  FromAllRanks<WindowSamples> shown;

  SHARDLIB_HOST_DEVICE void operator()(Index thread) const {
    Index const block = thread / round_samples;
    Index const k = thread % round_samples;
    WindowSamples const& own = shown.of(shown.own_rank, block);
    if (k >= own.count()) return;
    // The table's rows that are evicted if this one is the last to be.
    Index least = own.start + own.rows_in(k + 1);
    Index most = least;
    for (int rank = 0; rank < shown.ranks; ++rank) {
      if (rank == shown.own_rank) continue;
      WindowSamples const& other = shown.of(rank, block);
      Index const runs = other.count();
      Index const older =
          first_where({0, runs}, [&](Index j) { return own.ages[k] < other.ages[j]; });
      least += other.start + other.rows_in(older);
      most += other.start + (older < runs ? other.rows_in(older + 1) - 1 : other.length);
    }
    BatchState& state = *batches[block].state;
    if (most <= state.all_evicted) {
      add_atomically(state.least_evicted, own.rows_in(k + 1) - own.rows_in(k));
    } else if (least > state.all_evicted) {
      Index const staying = k + 1 < own.count() ? own.rows_in(k + 2) - own.rows_in(k + 1) : 1;
      add_atomically(state.most_evicted, -staying);
    }
  }
};

struct ForEachEvicted {
  SHARDLIB_INLINE static Index length(BlockBatch const& batch) {
    return batch.state->least_evicted;
  }
};

/// Puts them on top of the free rows. The queue must stand still for that.
struct PickEvicted : ForEachEvicted {
  SHARDLIB_INLINE static void run(BlockBatch const& batch, Index i) {
    IdMap const& map = batch.map;
    MapIndex const row = map.free_rows[map.free_count() + i] = map.queue.row_after(i);
    if (i + 1 == length(batch)) map.state->newest_evicted = map.last_uses[row];
  }
};

struct FreeEvicted : ForEachEvicted {
  SHARDLIB_INLINE static void run(BlockBatch const& batch, Index i) {
    MapIndex const row = batch.map.free_rows[batch.map.free_count() + i];
    batch.map.dequeue(row);
    batch.map.places[row] = vacant;
  }
};

}  // namespace shardlib::detail
