#pragma once

#include <shardlib/comm/group.hpp>

#include <functional>
#include <memory>

#include "lm/cpu/loops.hpp"
#include "lm/cpu/multiplier.hpp"

namespace lm {

/// The operations of engine/device.hpp on a CPU. Make it and use it on the rank's own thread.
class CpuDevice {
 public:
  using Place = sl::Cpu;

  static constexpr int row_alignment = 1;

  CpuDevice(sl::Group<> const& world, int threads);

  [[nodiscard]] static Place::StreamRef stream() { return {}; }

  /// How long the calling thread's devices have computed.
  struct Seconds {
    double products;
    double other_maths;
  };
  [[nodiscard]] static Seconds seconds();

  void multiply(Product const& product, void const* a, void const* b, void* c);

  template <class Formula>
  void map(Index rows, int columns, Formula const& formula) const {
    run(rows, cpu::MapRows<Formula>{formula, columns});
  }

  template <class Op, class Formula>
  void reduce_rows(Index rows, int columns, Formula const& formula) const {
    run(rows, cpu::ReduceRows<Op, Formula>{formula, columns});
  }

  template <class Formula, class T>
  void sum_columns(Index rows, int columns, Formula const& formula, T* sums) const {
    run(columns, cpu::SumColumns<Formula, T>{formula, rows, sums});
  }

 private:
  template <class Loop>
  void run(Index count, Loop const& loop) const {
    require_32_bit(count);
    share_out(count, [&loop](sl::Range part) { cpu::run_vectorised(loop, part); });
  }

  /// Gives each thread a part of [0, count).
  void share_out(Index count, std::function<void(sl::Range)> const& work) const;

  int threads_;
  cpu::Multiplier multiplier_;
};

}  // namespace lm
