#pragma once

#include <shardlib/comm/group.hpp>
#include <shardlib/core/lane_group.hpp>
#include <shardlib/device/cuda_loops.cuh>

#include <algorithm>
#include <bit>

#include "lm/cuda/multiplier.hpp"
#include "lm/engine/device.hpp"

// Neighbouring threads take neighbouring columns, so their accesses coalesce.

namespace lm {
namespace gpu {

/// A row has a power of two of threads, so a thread finds its row and columns without dividing.
template <class Formula>
struct MapColumns {
  Formula formula;
  int columns;
  int thread_bits;

  SHARDLIB_HOST_DEVICE void operator()(Index thread) const {
    int const threads = 1 << thread_bits;
    auto const element = formula(thread >> thread_bits);
    for (auto column = static_cast<int>(thread & (threads - 1)); column < columns;
         column += threads)
      element(column);
  }
};

/// A group of lanes shares a row, and joins its partial results in the tree that a CPU does.
template <class Op, class Formula>
struct ReduceRow {
  static constexpr int group_size = sl::detail::block_lanes;
  static constexpr int partials_per_lane = lm::lanes / group_size;
  static_assert(partials_per_lane == 4);

  Formula formula;
  int columns;

  static int lanes() { return group_size; }

  template <class Threads>
  SHARDLIB_INLINE void run(Index row) const {
    sl::detail::PerLane<float, Threads> own{};
    Threads::each_lane([&](int lane) SHARDLIB_INLINE_LAMBDA { own[lane] = of_lane(row, lane); });
    float const result = sl::detail::fold_lanes(
        own, [](float a, float b) SHARDLIB_INLINE_LAMBDA { return Op::combine(a, b); });
    Threads::each_lane([&](int lane) SHARDLIB_INLINE_LAMBDA {
      if (lane == 0) formula.finish(row, result);
    });
  }

  /// Its partial results do not depend on each other, so their loads are in flight together.
  [[nodiscard]] SHARDLIB_INLINE float of_lane(Index row, int lane) const {
    auto const term = formula(row);
    int live = columns;
    if constexpr (HasDeadColumns<Formula>) live = formula.live_columns(row);
    float partial[partials_per_lane]{Op::identity, Op::identity, Op::identity, Op::identity};
    int first = lane;
    for (; first + lm::lanes - group_size < live; first += lm::lanes) {
      for (int k = 0; k < partials_per_lane; ++k)
        partial[k] = Op::combine(partial[k], term(first + k * group_size));
    }
    for (int k = 0; k < partials_per_lane; ++k) {
      if (first + k * group_size < live)
        partial[k] = Op::combine(partial[k], term(first + k * group_size));
    }
    return Op::combine(Op::combine(partial[0], partial[2]), Op::combine(partial[1], partial[3]));
  }
};

/// Sums every `parts`-th row. The results are [part, column].
template <class Formula, class T>
struct SumSomeRows {
  Formula formula;
  Index rows;
  Index parts;
  int columns;
  T* sums;

  SHARDLIB_INLINE auto operator()(Index part) const {
    return [this, part](int column) {
      float sum = 0;
      for (Index row = part; row < rows; row += parts) sum += formula(row)(column);
      sums[part * columns + column] = T(sum);
    };
  }
};

/// Takes a column of those results as a row.
template <class T>
struct JoinParts {
  float const* partials;
  Index columns;
  T* sums;

  SHARDLIB_INLINE auto operator()(Index column) const {
    return [this, column](int part) { return partials[part * columns + column]; };
  }
  SHARDLIB_INLINE void finish(Index column, float sum) const { sums[column] = T(sum); }
};

}  // namespace gpu

/// The operations of engine/device.hpp on a GPU, queued on the group's stream.
class CudaDevice {
 public:
  using Place = sl::Cuda;

  /// cuBLAS's fastest kernels need rows that start on 16 bytes, and gain from 128.
  static constexpr int row_alignment = 64;

  CudaDevice(sl::Group<Place> const& world, int /*threads*/)
      : world_{world}, multiplier_{world.stream(), world.allocator()} {}

  [[nodiscard]] Place::StreamRef stream() const { return world_.stream(); }

  void multiply(Product const& product, void const* a, void const* b, void* c) const {
    multiplier_.multiply(product, a, b, c);
  }

  template <class Formula>
  void map(Index rows, int columns, Formula const& formula) const {
    // A thread's columns share the work on their row.
    constexpr int columns_per_thread = 8;
    constexpr int least_threads = 16;
    map_in_threads(rows, columns,
                   std::max(columns / columns_per_thread, std::min(columns, least_threads)),
                   formula);
  }

  template <class Op, class Formula>
  void reduce_rows(Index rows, int columns, Formula const& formula) const {
    require_32_bit(rows);
    sl::for_each(stream(), rows, gpu::ReduceRow<Op, Formula>{formula, columns});
  }

  /// The order of a sum depends on the rows alone, so a rank with fewer columns gets the same bits.
  template <class Formula, class T>
  void sum_columns(Index rows, int columns, Formula const& formula, T* sums) {
    // With 8,192 rows of 768 columns, that fills the 270,000 threads of an H100.
    constexpr Index rows_per_thread = 16;
    constexpr Index most_parts = 512;
    Index const parts = std::min(rows / rows_per_thread, most_parts);
    if (parts <= 1) {
      return map_in_threads(1, columns, columns,
                            gpu::SumSomeRows<Formula, T>{formula, rows, 1, columns, sums});
    }
    float* const partials = partials_for(parts * columns);
    map_in_threads(parts, columns, columns,
                   gpu::SumSomeRows<Formula, float>{formula, rows, parts, columns, partials});
    reduce_rows<Sum>(columns, static_cast<int>(parts), gpu::JoinParts<T>{partials, columns, sums});
  }

 private:
  /// Each row gets at least so many threads.
  template <class Formula>
  void map_in_threads(Index rows, int columns, int threads, Formula const& formula) const {
    if (columns == 0) return;
    require_32_bit(rows);
    auto const bits = static_cast<int>(std::bit_width(static_cast<unsigned>(threads - 1)));
    sl::for_each(stream(), rows << bits, gpu::MapColumns<Formula>{formula, columns, bits});
  }

  /// It grows during the first pass over a full micro-batch, and never after.
  float* partials_for(Index count) {
    if (partials_.size() < count) partials_ = {count, stream(), world_.allocator()};
    return partials_.data();
  }

  sl::Group<Place> world_;
  gpu::Multiplier multiplier_;
  sl::Buffer<float, Place> partials_;
};

}  // namespace lm
