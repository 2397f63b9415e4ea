#pragma once

#include <shardlib/core/vector_lanes.hpp>
#include <shardlib/device/loops.hpp>

#include <cstddef>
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

/// The loops of loops.hpp, on the calling thread.
struct CpuLoops {
  template <class Stream, class Function>
  static void for_each(Stream /*stream*/, Index count, Function const& function) {
    for (Index i = 0; i < count; ++i) function(i);
  }

  template <class Stream, class Formula>
  static void for_each_pack(Stream stream, Index count, Formula const& formula) {
    Index const body = count - count % widest_pack;
    if (body > 0) run_on(stream.simd(), Apply<Formula>{formula, 0, body});
    if (body < count) run_on(Simd::scalar, Apply<Formula>{formula, body, count});
  }

  template <class Stream, class Formula>
  static void for_each_pack(Stream stream, TaskList<Formula> const& list) {
    for (Index i = 0; i < list.task_count; ++i) {
      for_each_pack(stream, list.tasks[i].count, list.tasks[i].formula);
    }
  }

  template <class Stream, class Formula>
  static void for_each_row(Stream stream, Index count, Formula const& formula) {
    if (count > 0) run_on(stream.simd(), EachRow<Formula>{formula, count});
  }

  template <class Formula>
  static std::size_t sum_scratch_bytes(TaskList<Formula> const& /*list*/) {
    return 0;
  }

  template <class Stream, class Formula>
  static void sum_blocks(Stream stream, TaskList<Formula> const& list, ExactSum* sum,
                         std::span<std::byte> /*scratch*/) {
    *sum = ExactSum{};
    for (Index i = 0; i < list.task_count; ++i) {
      Task<Formula> const& task = list.tasks[i];
      Index const body = task.count - task.count % block_size;
      run_on(stream.simd(), SumBlocks<Formula>{task.formula, body, sum});
      if (body < task.count) sum->add(task.formula.short_block(body, task.count - body));
    }
  }

 private:
  static constexpr Index widest_pack = 16;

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
    Index count;

    template <class Pack>
    __attribute__((always_inline)) void run() const {
      for (Index i = 0; i < count; ++i) formula.template row<Pack>(i);
    }
  };

  template <class Formula>
  struct SumBlocks {
    Formula formula;
    Index count;
    ExactSum* sum;

    template <class Pack>
    __attribute__((always_inline)) void run() const {
      for (Index i = 0; i < count; i += block_size) {
        if constexpr (Pack::width == 1) {
          sum->add(formula.short_block(i, block_size));  // spares unrolling 64 loads
        } else {
          sum->add(formula.template block<Pack>(i));
        }
      }
    }
  };
};

}  // namespace shardlib::detail
