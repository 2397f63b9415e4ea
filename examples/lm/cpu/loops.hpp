#pragma once

#include <shardlib/device/cpu.hpp>

#include <algorithm>

#include "common/vectorised.hpp"
#include "lm/engine/device.hpp"

// The loops of engine/device.hpp over a part of their work, written for the compiler to vectorise.

// No element of a formula reads what another writes.
#if defined(__GNUC__) && !defined(__clang__)
#define LM_INDEPENDENT_ITERATIONS _Pragma("GCC ivdep")
#else
#define LM_INDEPENDENT_ITERATIONS
#endif

namespace lm::cpu {

/// Live columns are rounded up to whole vectors of 16-bit values.
template <class Formula>
int columns_to_compute(Formula const& formula, Index row, int columns) {
  if constexpr (HasDeadColumns<Formula>)
    return std::min((formula.live_columns(row) + 31) / 32 * 32, columns);
  return columns;
}

template <class Formula>
struct MapRows {
  Formula formula;
  int columns;

  void operator()(sl::Range rows) const {
    for (Index row = rows.begin; row < rows.end; ++row) {
      auto const element = formula(row);
      int const computed = columns_to_compute(formula, row, columns);
      LM_INDEPENDENT_ITERATIONS
      for (int column = 0; column < computed; ++column) element(column);
      if constexpr (HasDeadColumns<Formula>) {
        auto const blank = formula.blank(row);
        for (int column = computed; column < columns; ++column) blank(column);
      }
    }
  }
};

template <class Op, class Formula>
struct ReduceRows {
  Formula formula;
  int columns;

  void operator()(sl::Range rows) const {
    for (Index row = rows.begin; row < rows.end; ++row) {
      auto const term = formula(row);
      alignas(64) float partial[lanes];
      std::ranges::fill(partial, Op::identity);
      int const computed = columns_to_compute(formula, row, columns);
      for (int first = 0; first < computed; first += lanes) {
        int const count = std::min(computed - first, int{lanes});
        LM_INDEPENDENT_ITERATIONS
        for (int i = 0; i < count; ++i) partial[i] = Op::combine(partial[i], term(first + i));
      }
      formula.finish(row, combine<lanes / 2>(partial));
    }
  }

  template <int Half>
  static float combine(float* partial) {
#pragma GCC unroll 1  // unrolled first, it would stay scalar
    for (int i = 0; i < Half; ++i) partial[i] = Op::combine(partial[i], partial[i + Half]);
    if constexpr (Half > 1) return combine<Half / 2>(partial);
    return partial[0];
  }
};

template <class Formula, class T>
struct SumColumns {
  Formula formula;
  Index rows;
  T* sums;

  void operator()(sl::Range columns) const {
    constexpr Index tile = 1024;
    for (Index first = columns.begin; first < columns.end; first += tile) {
      auto const count = static_cast<int>(std::min(columns.end - first, Index{tile}));
      alignas(64) float partial[tile] = {};
      for (Index row = 0; row < rows; ++row) {
        auto const term = formula(row);
        LM_INDEPENDENT_ITERATIONS
        for (int i = 0; i < count; ++i) partial[i] += term(static_cast<int>(first) + i);
      }
      for (int i = 0; i < count; ++i) sums[first + i] = T(partial[i]);
    }
  }
};

using examples::run_vectorised;

}  // namespace lm::cpu
