#pragma once

#include <shardlib/core/callback.hpp>
#include <shardlib/core/shape.hpp>
#include <shardlib/core/vector_lanes.hpp>
#include <shardlib/device/loops.hpp>

#include <algorithm>
#include <cstddef>
#include <mutex>
#include <span>

namespace shardlib::detail {

#ifndef __CUDA_ARCH__
// Each of these compiles `loop.run<Pack>()`, and all that it calls, for one instruction set. The
// loop comes by value so that its pointers can stay in registers.
template <class Lanes, class Loop>
__attribute__((flatten, noinline)) void run_on(Loop loop) {
  loop.template run<Pack<Lanes>>();
}
#ifdef __x86_64__
template <class Loop>
SHARDLIB_AVX2 __attribute__((flatten)) void run_on_avx2(Loop loop) {
  loop.template run<Pack<Avx2Lanes>>();
}
template <class Loop>
SHARDLIB_AVX512 __attribute__((flatten)) void run_on_avx512(Loop loop) {
  loop.template run<Pack<Avx512Lanes>>();
}
#endif
#endif

template <class Loop>
void run_on([[maybe_unused]] Simd simd, [[maybe_unused]] Loop const& loop) {
#ifndef __CUDA_ARCH__
#ifdef __x86_64__
  if (simd == Simd::avx512) return run_on_avx512(loop);
  if (simd == Simd::avx2) return run_on_avx2(loop);
#endif
  if (simd == Simd::portable) return run_on<PortableLanes>(loop);
  run_on<ScalarLanes<1>>(loop);
#endif
}

/// The threads of one rank.
class Team {
 public:
  explicit Team(int size) : size_{size} {}
  [[nodiscard]] int size() const { return size_; }
  /// Calls `work(part)` for each of `size()` parts at once, and returns when all have.
  virtual void run(Callback<void(int)> work) = 0;

 protected:
  ~Team() = default;

 private:
  int size_;
};

/// Calls `work(Range)` on runs that make up some blocks: one, unless there is enough for a team.
SHARDLIB_NOINLINE inline void share_out(Team* team, Index blocks, Callback<void(Range)> work) {
  constexpr Index least_for_a_thread = 2048;  // about as long as it takes to wake one
  if (team == nullptr || blocks < 2 * least_for_a_thread) return work({0, blocks});
  Index const each = std::max(ceil_div<Index>(blocks, team->size()), least_for_a_thread);
  team->run([&](int part) { work(chunk(blocks, each, part)); });
}

/// The loops of loops.hpp. All but `for_each` use the stream's team, if it has one.
struct CpuLoops {
  template <class Stream, class Function>
  static void for_each(Stream /*stream*/, Index count, Function const& function) {
    for (Index i = 0; i < count; ++i) function(i);
  }

  template <class Stream, class Formula>
  static void for_each_pack(Stream stream, Index count, Formula const& formula) {
    Task<Formula> const task{formula, count, 0};
    for_each_pack(stream, TaskList<Formula>{&task, 1, ceil_div(count, block_size), nullptr});
  }

  template <class Stream, class Formula>
  static void for_each_pack(Stream stream, TaskList<Formula> const& list) {
    share_out(stream.team(), list.block_count, [&](Range blocks) {
      for_each_part(list, blocks, [&](Formula const& formula, Range part) {
        apply(stream.simd(), formula, part);
      });
    });
  }

  /// One pass over memory: the second formula finds what the first wrote still in the cache.
  template <class Stream, class Formula>
  static void for_each_pack_then_block(Stream stream, TaskList<Formula> const& list) {
    constexpr Index chunk_size = 16 * block_size;
    share_out(stream.team(), list.block_count, [&](Range blocks) {
      for_each_part(list, blocks, [&](Formula const& formula, Range part) {
        for (Index first = part.begin; first < part.end; first += chunk_size) {
          Index const end = std::min(first + chunk_size, part.end);
          apply(stream.simd(), formula, {first, end});
          run_on(stream.simd(),
                 EachRow<decltype(formula.next())>{
                     formula.next(), {first / block_size, ceil_div(end, block_size)}});
        }
      });
    });
  }

  template <class Stream, class Formula>
  static void for_each_row(Stream stream, Index count, Formula const& formula) {
    share_out(stream.team(), count,
              [&](Range rows) { run_on(stream.simd(), EachRow<Formula>{formula, rows}); });
  }

  template <class Stream, class Formula>
  static void sum_blocks(Stream stream, TaskList<Formula> const& list, ExactSum* sum) {
    *sum = ExactSum{};
    std::mutex adding;
    share_out(stream.team(), list.block_count, [&](Range blocks) {
      ExactSum own{};
      for_each_part(list, blocks, [&](Formula const& formula, Range part) {
        run_on(stream.simd(), SumBlocks<Formula>{formula, part, &own});
      });
      std::lock_guard const lock{adding};
      *sum = *sum + own;
    });
  }

  static std::size_t scratch_bytes(KeySort const& /*work*/) { return 0; }

  template <class Stream>
  static std::int32_t const* run(Stream /*stream*/, KeySort const& work,
                                 std::span<std::byte> /*scratch*/) {
    sort_on_host(work);
    return work.spare_values;
  }

 private:
  static constexpr Index widest_pack = 16;

  template <class Formula>
  static void apply(Simd simd, Formula const& formula, Range part) {
    Index const body = part.end - part.size() % widest_pack;
    if (body > part.begin) run_on(simd, Apply<Formula>{formula, part.begin, body});
    if (body < part.end) run_on(Simd::scalar, Apply<Formula>{formula, body, part.end});
  }

  /// Calls `visit(formula, its elements)` for each task that has some of these blocks.
  template <class Formula, class Visit>
  static void for_each_part(TaskList<Formula> const& list, Range blocks, Visit visit) {
    for (Index i = 0; i < list.task_count && list.tasks[i].first_block < blocks.end; ++i) {
      Task<Formula> const& task = list.tasks[i];
      Range const wanted{(blocks.begin - task.first_block) * block_size,
                         (blocks.end - task.first_block) * block_size};
      if (Range const part = clamp(wanted, {0, task.count}); !part.empty())
        visit(task.formula, part);
    }
  }

  template <class Formula>
  struct Apply {
    Formula formula;
    Index begin;
    Index end;

    template <class Pack>
    __attribute__((always_inline)) void run() const {
      if constexpr (Pack::width >= 8 && requires { formula.is_usual(); }) {
        if (formula.is_usual()) return formula.template apply_usual<Pack>(begin, end);
      }
      for (Index i = begin; i < end; i += Pack::width) formula.template apply<Pack>(i);
    }
  };

  template <class Formula>
  struct EachRow {
    Formula formula;
    Range rows;

    template <class Pack>
    __attribute__((always_inline)) void run() const {
      if constexpr (Pack::width >= 8 && requires { formula.may_hold_rows(); }) {
        if (formula.may_hold_rows() && run_held<Pack, 1>()) return;
      }
      for (Index i = rows.begin; i < rows.end; ++i) formula.template row<Pack>(i);
      if constexpr (requires { formula.finish(); }) formula.finish();
    }

    /// Says whether a row is `Count` packs, or some doubling of that which registers can hold.
    template <class Pack, int Count>
    __attribute__((always_inline)) bool run_held() const {
      if (formula.row_width() == Count * Pack::width) {
        formula.template held_rows<Pack, Count>(rows);
        return true;
      }
      if constexpr (Count < 8) return run_held<Pack, 2 * Count>();
      return false;
    }
  };

  template <class Formula>
  struct SumBlocks {
    Formula formula;
    Range part;
    ExactSum* sum;

    template <class Pack>
    __attribute__((always_inline)) void run() const {
      // Terms that take turns between sums need not wait for each other's stores.
      ExactSum sums[4]{};
      unsigned turn = 0;
      formula.template blocks<Pack>(part, [&](float value) { sums[turn++ % 4].add(value); });
      for (ExactSum const& each : sums) *sum = *sum + each;
    }
  };
};

}  // namespace shardlib::detail
