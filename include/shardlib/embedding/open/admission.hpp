#pragma once

#include <shardlib/device/key_sort.hpp>
#include <shardlib/embedding/open/id_map.hpp>
#include <shardlib/embedding/table_layout.hpp>
#include <shardlib/kernels/rows.hpp>
#include <shardlib/tensor/row_store.hpp>

// The steps that turn a lookup's ids into rows, in their order. Those of eviction.hpp come between
// `DequeueHits` and `AdmitIds`. Each serves all of a rank's open tables in one launch.

namespace shardlib::detail {

/// What the steps of one lookup find out about one block, and pass on to later ones.
struct BatchState {
  /// The ids without repeats, and those of them that have no row yet.
  /// @{
  Index distinct;
  Index unknown;
  /// @}
  /// The block evicts between so many of its oldest rows. In the end the two are equal.
  /// @{
  MapIndex least_evicted;
  MapIndex most_evicted;
  /// @}
  /// What all blocks evict.
  Index all_evicted;
};

/// One lookup's work on one block. A rank that has no block of the table has no ids, and no rows.
struct BlockBatch {
  IdMap map;
  BatchState* state;
  /// The most ids that the table holds, and that a block does.
  /// @{
  Index table_limit;
  Index block_limit;
  /// @}
  /// The lookup's number, and that of the oldest one whose rows must stay.
  /// @{
  Index now;
  Index oldest_in_use;
  /// @}
  /// The queue's first place after all that have been used.
  Index queue_end;

  /// The ids that have come. The arrays below have room for as many.
  Index size;
  /// The ids, which end as their rows.
  Index* rows;
  /// The sort's arrays, whose `order` counts from `first`.
  /// @{
  std::uint64_t* keys;
  Position const* order;
  Position const* runs;
  Index first;
  /// @}
  /// For each id, its index among the distinct ones.
  Position* numbers;
  /// For each of those: the id, and its row.
  /// @{
  Index* distinct_ids;
  MapIndex* distinct_rows;
  /// @}
  /// Two counts in each word, which one scan sums over all blocks: in the low half of unknown ids,
  /// and in the high half of hits that no lookup in use has.
  std::uint64_t* marks;
  /// The rows that have changed hands, and then `no_row`.
  Index* new_rows;

  [[nodiscard]] SHARDLIB_INLINE std::uint64_t marks_before(Index i) const {
    return (first + i > 0 ? marks[i - 1] : 0) - (first > 0 ? marks[-1] : 0);
  }
  [[nodiscard]] SHARDLIB_INLINE Index unknown_before(Index i) const {
    return static_cast<std::uint32_t>(marks_before(i));
  }
};

/// Runs `Step::run(batch, i)` for each block, and each i below `Step::length(batch)`.
template <class Step>
struct InEachBlock {
  struct Part {
    BlockBatch batch;
    Index length;
  };

  BlockBatch const* batches;

  [[nodiscard]] SHARDLIB_INLINE Part part(Index block) const {
    return {batches[block], Step::length(batches[block])};
  }
  SHARDLIB_INLINE void operator()(Part const& part, Index i) const { Step::run(part.batch, i); }
};

struct ForEachId {
  SHARDLIB_INLINE static Index length(BlockBatch const& batch) { return batch.size; }
};

struct ForEachDistinctId {
  SHARDLIB_INLINE static Index length(BlockBatch const& batch) {
    return batch.size > 0 ? batch.state->distinct : 0;
  }
};

struct KeyIds : ForEachId {
  SHARDLIB_INLINE static void run(BlockBatch const& batch, Index i) {
    batch.keys[i] = order_key(batch.rows[i]);
  }
};

/// Follows the sort.
struct ListDistinctIds : ForEachId {
  SHARDLIB_INLINE static void run(BlockBatch const& batch, Index i) {
    Index const position = batch.order[i] - batch.first;
    Position const number = batch.runs[i];
    batch.numbers[position] = number;
    if (i == 0 || batch.runs[i - 1] != number) batch.distinct_ids[number] = batch.rows[position];
    if (i + 1 == batch.size) batch.state->distinct = Index{number} + 1;
  }
};

struct FindIds : ForEachId {
  SHARDLIB_INLINE static void run(BlockBatch const& batch, Index i) {
    std::uint64_t mark = 0;
    if (i < batch.state->distinct) {
      MapIndex const row = batch.distinct_rows[i] = batch.map.find(batch.distinct_ids[i]);
      mark =
          row == vacant ? 1 : std::uint64_t{batch.map.last_uses[row] < batch.oldest_in_use} << 32;
    }
    batch.marks[i] = mark;
    batch.new_rows[i] = no_row;
  }
};

/// What a block tells all ranks first.
struct BlockDemand {
  Index held;
  Index unknown;
};

/// Follows the scan of the marks. A thread takes a block.
struct WeighBatches {
  BlockBatch const* batches;
  BlockDemand* demands;

  SHARDLIB_HOST_DEVICE void operator()(Index block) const {
    BlockBatch const& batch = batches[block];
    if (batch.size == 0) batch.state->distinct = 0;
    batch.state->unknown = batch.unknown_before(batch.size);
    demands[block] = {batch.map.held(), batch.state->unknown};
  }
};

/// Finds the rows that a block must keep, for this lookup and for the others that are in use. It is
/// left out if the host knows that they fit. A thread takes a block.
struct CountNeededRows {
  BlockBatch const* batches;
  Index* needed;

  SHARDLIB_HOST_DEVICE void operator()(Index block) const {
    BlockBatch const& batch = batches[block];
    Index const held = batch.map.held();
    auto const idle_hits = static_cast<Index>(batch.marks_before(batch.size) >> 32);
    needed[block] = held + batch.state->unknown + idle_hits;
    needed[block] -= first_where({0, held}, [&](Index older) {
      return batch.map.age_after(older).last_use >= batch.oldest_in_use;
    });
  }
};

/// The first step that changes the map.
struct DequeueHits : ForEachDistinctId {
  SHARDLIB_INLINE static void run(BlockBatch const& batch, Index i) {
    if (batch.distinct_rows[i] != vacant) batch.map.dequeue(batch.distinct_rows[i]);
  }
};

/// Gives the unknown ids free rows, and puts the rows of all at the end of the queue.
struct AdmitIds : ForEachDistinctId {
  SHARDLIB_INLINE static void run(BlockBatch const& batch, Index i) {
    IdMap const& map = batch.map;
    MapIndex row = batch.distinct_rows[i];
    if (row == vacant) {
      Index const k = batch.unknown_before(i);
      row = map.free_rows[map.free_count() + batch.state->least_evicted - 1 - k];
      batch.new_rows[k] = batch.distinct_rows[i] = row;
      map.ids[row] = batch.distinct_ids[i];
      map.enter(row);
    }
    Index const place = batch.queue_end + i;
    map.last_uses[row] = batch.now;
    map.places[row] = static_cast<MapIndex>(place);
    map.queue.rows[place] = row;
    // One thread counts for a leaf, so that few contend for the nodes above.
    Index const in_leaf = UseQueue::fan_out - place % UseQueue::fan_out;
    Index const left = batch.state->distinct - i;
    if (i == 0 || in_leaf == UseQueue::fan_out)
      map.queue.count(place, left < in_leaf ? left : in_leaf);
  }
};

/// A thread takes a block.
struct CountBatches {
  BlockBatch const* batches;
  bool is_evaluation;

  SHARDLIB_HOST_DEVICE void operator()(Index block) const {
    BatchState const& state = *batches[block].state;
    IdCounts& counts = batches[block].map.state->counts;
    if (is_evaluation) {
      counts.misses += state.unknown;
      return;
    }
    counts.held += state.unknown - state.least_evicted;
    counts.hits += state.distinct - state.unknown;
    counts.admissions += state.unknown;
    counts.evictions += state.least_evicted;
  }
};

/// An id that has no row reads the one that stays zero.
struct WriteRowsOfIds : ForEachId {
  SHARDLIB_INLINE static void run(BlockBatch const& batch, Index i) {
    MapIndex const row = batch.distinct_rows[batch.numbers[i]];
    batch.rows[i] = row == vacant ? batch.map.usable_rows : row;
  }
};

/// One array of one block, in which the rows that have changed hands start afresh.
struct FreshRows {
  RowArray array;
  /// If not, it is state, and gets zeros.
  bool is_weights;
  TableInit init;
  RandomKey key;
  BatchState const* state;
  Index const* ids;
  Index const* rows;
  /// Where those rows are in the array.
  Index const* places;
};

/// A GPU's thread takes an element, and a CPU's a row.
struct WriteFreshRows {
  struct Part {
    FreshRows fresh;
    Index length;
  };

  FreshRows const* all;
  bool is_by_row;

  [[nodiscard]] SHARDLIB_INLINE Part part(Index array) const {
    return {all[array], all[array].state->unknown * (is_by_row ? 1 : all[array].array.width)};
  }

  SHARDLIB_INLINE void operator()(Part const& part, Index i) const {
    FreshRows const& fresh = part.fresh;
    Index const width = fresh.array.width;
    Index const k = is_by_row ? i : i / width;
    Range const columns = is_by_row ? Range{0, width} : Range{i % width, i % width + 1};
    // A draw for each element would cost a CPU more than all the rest of a step.
    std::uint64_t const seed = fresh.is_weights ? fresh.key.bits(fresh.ids[fresh.rows[k]]) : 0;
    for (Index column = columns.begin; column < columns.end; ++column) {
      double const value =
          fresh.is_weights ? fresh.init.from(mix(seed, static_cast<std::uint64_t>(column))) : 0;
      ScalarPack{static_cast<float>(value)}.store(FloatArray{fresh.array.data, fresh.array.dtype},
                                                  fresh.places[k] * width + column);
    }
  }
};

}  // namespace shardlib::detail
