#pragma once

#include <shardlib/core/exact_sum.hpp>
#include <shardlib/core/lane_group.hpp>
#include <shardlib/device/key_sort.hpp>

#include <cstdint>
#include <type_traits>

// All work on a placement's memory passes through the loops of `Loops<Place>`:
//
//   for_each(stream, count, function)        calls function(i)
//   for_each_pack(stream, count, formula)    calls formula.apply<Pack>(i)
//   for_each_pack(stream, tasks)             the same over many arrays, in one launch
//   for_each_pack_then_block(stream, tasks)  the same, and then formula.next().row<Pack>(block)
//   for_each_row(stream, count, formula)     calls formula.row<Pack>(i), which walks a row
//   sum_blocks(stream, tasks, sum)           exactly sums what formula.blocks<Pack> gives
//   run(stream, work, scratch)               a sort or a scan of key_sort.hpp
//
// A formula is trivially copyable, and its `is_aligned()` says whether 16-byte accesses are safe.
// It may offer CPUs a faster `apply_usual<Pack>(begin, end)`, for when `is_usual()`.
// On a GPU the lanes of a group share each row and block, as lane_group.hpp describes. A row
// formula may give the most columns that it walks as `row_width()`, so that narrow rows take fewer
// lanes. A CPU's thread calls a formula's `finish()`, if it has one, after the last of its rows.
// A row formula may offer CPUs `held_rows<Pack, Count>(rows)`, for when it `may_hold_rows()` and
// its `row_width()` is 1, 2, 4 or 8 packs.

namespace shardlib {
namespace detail {

template <class Place>
struct Loops {
  static_assert(!std::is_same_v<Place, Place>,
                "shardlib: kernels run only on the placements Cpu, Pinned and Cuda");
};

/// A formula on one array.
template <class Formula>
struct Task {
  Formula formula;
  Index count;
  /// The blocks of all earlier tasks of the list.
  Index first_block;
};

/// Tasks in the placement's memory, with an index that finds the task of any block at once.
template <class Formula>
struct TaskList {
  static constexpr Index blocks_per_tile = 64;

  Task<Formula> const* tasks;
  Index task_count;
  Index block_count;
  /// For each tile of blocks, the task that holds its first one. One task needs none.
  std::uint32_t const* tile_tasks;

  [[nodiscard]] SHARDLIB_INLINE Task<Formula> const& task_of(Index block) const {
    Index task = tile_tasks == nullptr ? 0 : tile_tasks[block / blocks_per_tile];
    while (task + 1 < task_count && tasks[task + 1].first_block <= block) ++task;
    return tasks[task];
  }
};

}  // namespace detail

/// Queues `function(i)` for each i in [0, count), in any order and perhaps at once. For a GPU, the
/// function is trivially copyable and its call operator is `SHARDLIB_HOST_DEVICE`.
template <class Stream, class Function>
void for_each(Stream const& stream, Index count, Function const& function) {
  if (count > 0) detail::Loops<typename Stream::Place>::for_each(stream, count, function);
}

/// Queues `formula.apply<Pack>(i)` for packs that cover [0, count), as described above.
template <class Stream, class Formula>
void for_each_pack(Stream const& stream, Index count, Formula const& formula) {
  if (count > 0) detail::Loops<typename Stream::Place>::for_each_pack(stream, count, formula);
}

}  // namespace shardlib
