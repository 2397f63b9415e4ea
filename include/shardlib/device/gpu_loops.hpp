#pragma once

#include <shardlib/device/loops.hpp>

#include <cstddef>
#include <cstdint>
#include <span>

// How a GPU's threads divide the loops of loops.hpp. Nothing here needs nvcc: a `Grid` supplies
//
//   for_each(stream, count, function)    in `count` threads, or lane groups for a `GroupFunction`
//   sum(stream, groups, function, sum)   zeroes the `ExactSum`, which the groups then add to
//   run(stream, a sort or a scan, scratch)
//   scratch_bytes(a sort or a scan)

namespace shardlib::detail {

/// What runs as `run<Threads>(group)`, in groups of `lanes()` threads. See lane_group.hpp.
template <class Function>
concept GroupFunction = requires(Function const& function) { function.lanes(); };

/// Applies a formula to the block that starts at `first`, in an array of `count` elements.
template <class Threads, class Formula>
SHARDLIB_INLINE void apply_to_block(Formula const& formula, Index first, Index count) {
  Range columns{first, first + block_length(first, count)};
  if (formula.is_aligned())
    columns = apply_to_packs<LanePack<lane_width, Threads>>(columns, formula);
  apply_to_packs<LanePack<1, Threads>>(columns, formula);
}

template <class Threads, class Formula>
SHARDLIB_INLINE void apply_to_row(Formula const& formula, Index row) {
  if (formula.is_aligned()) return formula.template row<LanePack<lane_width, Threads>>(row);
  formula.template row<LanePack<1, Threads>>(row);
}

/// A block of 16-bit elements keeps this many lanes busy. One of floats takes them two turns.
inline constexpr int element_lanes = block_lanes / 2;

template <class Formula>
struct PackThread {
  Formula formula;
  Index count;

  static int lanes() { return element_lanes; }

  template <class Threads>
  SHARDLIB_INLINE void run(Index block) const {
    apply_to_block<Threads>(formula, block * block_size, count);
  }
};

template <class Formula>
struct TaskThread {
  TaskList<Formula> list;

  static int lanes() { return element_lanes; }

  template <class Threads>
  SHARDLIB_INLINE void run(Index block) const {
    Task<Formula> const task = list.task_of(block);
    apply_to_block<Threads>(task.formula, (block - task.first_block) * block_size, task.count);
  }
};

/// Takes a block through both of its task's formulas. The second finds it in the cache.
template <class Formula>
struct FollowThread {
  TaskList<Formula> list;

  static int lanes() { return block_lanes; }

  template <class Threads>
  SHARDLIB_INLINE void run(Index block) const {
    Task<Formula> const& task = list.task_of(block);
    Index const own = block - task.first_block;
    apply_to_block<Threads>(Formula{task.formula}, own * block_size, task.count);
    Threads::sync();
    apply_to_row<Threads>(task.formula.next(), own);
  }
};

template <class Formula>
struct RowThread {
  Formula formula;

  [[nodiscard]] int lanes() const {
    int lanes = block_lanes;
    if constexpr (requires { formula.row_width(); }) {
      while (lanes > 1 && Index{lanes / 2} * lane_width >= formula.row_width()) lanes /= 2;
    }
    return lanes;
  }

  template <class Threads>
  SHARDLIB_INLINE void run(Index row) const {
    apply_to_row<Threads>(formula, row);
  }
};

/// Adds a run of blocks to an exact sum. Each lane keeps one bin, in a register.
template <class Formula>
struct BlockThread {
  static_assert(ExactSum::bin_count <= block_lanes);
  static constexpr Index blocks_per_group = 16;

  TaskList<Formula> list;

  static int lanes() { return block_lanes; }

  template <class Threads>
  SHARDLIB_INLINE void run(Index group, ExactSum* sum) const {
    PerLane<std::int64_t, Threads> bins{};
    ScalarPack largest{0};
    auto const add = [&](float value) SHARDLIB_INLINE_LAMBDA {
      ExactSum::Term const term = ExactSum::split(value);
      Threads::each_lane([&](int lane) SHARDLIB_INLINE_LAMBDA { bins[lane] += term.in_bin(lane); });
      largest = largest.larger_magnitude(value);
    };
    Index const end = (group + 1) * blocks_per_group;
    for (Index block = group * blocks_per_group; block < end && block < list.block_count;) {
      Task<Formula> const task = list.task_of(block);
      Index const last = (end - task.first_block) * block_size;
      Range const part{(block - task.first_block) * block_size,
                       last < task.count ? last : task.count};
      if (task.formula.is_aligned()) {
        task.formula.template blocks<LanePack<lane_width, Threads>>(part, add);
      } else {
        task.formula.template blocks<LanePack<1, Threads>>(part, add);
      }
      block += ceil_div(part.size(), block_size);
    }
    Threads::each_lane([&](int lane) SHARDLIB_INLINE_LAMBDA {
      if (bins[lane] != 0) Threads::atomic_add(sum->bins[lane], bins[lane]);
      if (lane == 0) Threads::atomic_max(sum->largest, bit_cast<std::uint32_t>(largest.sum()));
    });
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
    for_each(stream, ceil_div(count, block_size), PackThread<Formula>{formula, count});
  }

  template <class Stream, class Formula>
  static void for_each_pack(Stream stream, TaskList<Formula> const& list) {
    for_each(stream, list.block_count, TaskThread<Formula>{list});
  }

  template <class Stream, class Formula>
  static void for_each_pack_then_block(Stream stream, TaskList<Formula> const& list) {
    for_each(stream, list.block_count, FollowThread<Formula>{list});
  }

  template <class Stream, class Formula>
  static void for_each_row(Stream stream, Index count, Formula const& formula) {
    for_each(stream, count, RowThread<Formula>{formula});
  }

  template <class Stream, class Formula>
  static void sum_blocks(Stream stream, TaskList<Formula> const& list, ExactSum* sum) {
    Grid::sum(stream.get(), ceil_div(list.block_count, BlockThread<Formula>::blocks_per_group),
              BlockThread<Formula>{list}, sum);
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
