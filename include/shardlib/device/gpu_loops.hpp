#pragma once

#include <shardlib/device/loops.hpp>

#include <cstddef>
#include <span>

// How a GPU's threads divide the loops of loops.hpp. Nothing here needs nvcc: a `Grid` supplies
//
//   for_each(stream, threads, function)
//   sum(stream, threads, function, ExactSum* sum, scratch)
//   sum_scratch_bytes(threads, function)
//   run(stream, a sort or a scan, scratch)
//   scratch_bytes(a sort or a scan)

namespace shardlib::detail {

/// Applies a formula to up to one pack, starting at `first`.
template <class Formula>
SHARDLIB_INLINE void apply_in_thread(Formula const& formula, Index first, Index count) {
  if (first + GpuPack::width <= count && formula.is_aligned()) {
    return formula.template apply<GpuPack>(first);
  }
  Index const end = first + GpuPack::width < count ? first + GpuPack::width : count;
  SHARDLIB_NO_UNROLL
  for (Index i = first; i < end; ++i) formula.template apply<ScalarPack>(i);
}

template <class Formula>
struct PackThread {
  Formula formula;
  Index count;

  SHARDLIB_INLINE void operator()(Index thread) const {
    apply_in_thread(formula, thread * GpuPack::width, count);
  }
};

template <class Formula>
struct TaskThread {
  static constexpr Index per_block = block_size / GpuPack::width;

  TaskList<Formula> list;

  SHARDLIB_INLINE void operator()(Index thread) const {
    Task<Formula> const task = list.task_of(thread / per_block);
    apply_in_thread(task.formula, (thread - task.first_block * per_block) * GpuPack::width,
                    task.count);
  }
};

template <class Formula>
struct RowThread {
  Formula formula;

  SHARDLIB_INLINE void operator()(Index row) const {
    if (formula.is_aligned()) return formula.template row<GpuPack>(row);
    formula.template row<ScalarPack>(row);
  }
};

/// One thread takes one block through its task's second formula.
template <class Formula>
struct FollowThread {
  TaskList<Formula> list;

  SHARDLIB_INLINE void operator()(Index block) const {
    Task<Formula> const& task = list.task_of(block);
    using Next = decltype(task.formula.next());
    RowThread<Next>{task.formula.next()}(block - task.first_block);
  }
};

/// One thread sums one block, so the tree needs no exchange between threads.
template <class Formula>
struct BlockThread {
  TaskList<Formula> list;

  SHARDLIB_INLINE ExactSum operator()(Index block) const {
    Task<Formula> const task = list.task_of(block);
    Index const first = (block - task.first_block) * block_size;
    bool const is_whole = first + block_size <= task.count && task.formula.is_aligned();
    return ExactSum::of(is_whole ? task.formula.template block<GpuPack>(first)
                                 : task.formula.short_block(first, task.count - first));
  }
};

template <class Grid>
struct GpuLoops {
  template <class Stream, class Function>
  static void for_each(Stream const& stream, Index count, Function const& function) {
    static_assert(std::is_trivially_copyable_v<Function>,
                  "shardlib: a function that runs on a GPU must be trivially copyable");
    if (count > 0) Grid::for_each(stream.get(), count, function);
  }

  template <class Stream, class Formula>
  static void for_each_pack(Stream stream, Index count, Formula const& formula) {
    for_each(stream, ceil_div<Index>(count, GpuPack::width), PackThread<Formula>{formula, count});
  }

  template <class Stream, class Formula>
  static void for_each_pack(Stream stream, TaskList<Formula> const& list) {
    for_each(stream, list.block_count * TaskThread<Formula>::per_block, TaskThread<Formula>{list});
  }

  /// Two launches: the eight threads of a block could not share their results.
  template <class Stream, class Formula>
  static void for_each_pack_then_block(Stream stream, TaskList<Formula> const& list) {
    for_each_pack(stream, list);
    for_each(stream, list.block_count, FollowThread<Formula>{list});
  }

  template <class Stream, class Formula>
  static void for_each_row(Stream stream, Index count, Formula const& formula) {
    for_each(stream, count, RowThread<Formula>{formula});
  }

  template <class Formula>
  static std::size_t sum_scratch_bytes(TaskList<Formula> const& list) {
    return Grid::sum_scratch_bytes(list.block_count, BlockThread<Formula>{list});
  }

  template <class Stream, class Formula>
  static void sum_blocks(Stream stream, TaskList<Formula> const& list, ExactSum* sum,
                         std::span<std::byte> scratch) {
    Grid::sum(stream.get(), list.block_count, BlockThread<Formula>{list}, sum, scratch);
  }

  template <class Work>
  static std::size_t scratch_bytes(Work const& work) {
    return Grid::scratch_bytes(work);
  }

  template <class Stream, class Work>
  static typename Work::Result run(Stream stream, Work const& work, std::span<std::byte> scratch) {
    return Grid::run(stream.get(), work, scratch);
  }
};

}  // namespace shardlib::detail
