#pragma once

#include <shardlib/comm/group.hpp>
#include <shardlib/device/cuda_loops.cuh>

#include "lm/cuda/multiplier.hpp"
#include "lm/engine/device.hpp"

// Neighbouring threads take neighbouring columns, so their accesses coalesce. A reduction takes two
// launches: one fills `lanes` partial results, and the next combines them in order.

namespace lm {
namespace gpu {

template <class Formula>
struct MapElement {
  Formula formula;
  int columns;

  SHARDLIB_HOST_DEVICE void operator()(Index thread) const {
    formula(thread / columns)(static_cast<int>(thread % columns));
  }
};

template <class Op, class Formula>
struct ReduceRowLane {
  Formula formula;
  Index rows;
  int columns;
  float* partials;

  SHARDLIB_HOST_DEVICE void operator()(Index thread) const {
    Index const row = thread / lanes;
    auto const lane = static_cast<int>(thread % lanes);
    auto const term = formula(row);
    float result = Op::identity;
    for (int column = lane; column < columns; column += lanes) {
      result = Op::combine(result, term(column));
    }
    partials[lane * rows + row] = result;
  }
};

template <class Formula>
struct SumColumnLane {
  Formula formula;
  Index rows;
  int columns;
  float* partials;

  SHARDLIB_HOST_DEVICE void operator()(Index thread) const {
    auto const column = static_cast<int>(thread % columns);
    float sum = 0;
    for (Index row = thread / columns; row < rows; row += lanes) sum += formula(row)(column);
    partials[thread] = sum;
  }
};

/// The partial results are [lane, count].
template <class Op, class Receiver>
struct CombineLanes {
  Receiver receiver;
  float const* partials;
  Index count;

  SHARDLIB_HOST_DEVICE void operator()(Index i) const {
    float result = Op::identity;
    for (int lane = 0; lane < lanes; ++lane) {
      result = Op::combine(result, partials[lane * count + i]);
    }
    receiver.finish(i, result);
  }
};

template <class T>
struct Store {
  T* values;
  SHARDLIB_HOST_DEVICE void finish(Index i, float value) const { values[i] = T(value); }
};

}  // namespace gpu

/// The operations of engine/device.hpp on a GPU, queued on the group's stream.
class CudaDevice {
 public:
  using Place = sl::Cuda;

  CudaDevice(sl::Group<Place> const& world, int /*threads*/)
      : world_{world}, multiplier_{world.stream(), world.allocator()} {}

  [[nodiscard]] Place::StreamRef stream() const { return world_.stream(); }

  void multiply(Product const& product, void const* a, void const* b, void* c) const {
    multiplier_.multiply(product, a, b, c);
  }

  template <class Formula>
  void map(Index rows, int columns, Formula const& formula) const {
    sl::for_each(stream(), rows * columns, gpu::MapElement<Formula>{formula, columns});
  }

  template <class Op, class Formula>
  void reduce_rows(Index rows, int columns, Formula const& formula) {
    float* const partials = partials_for(rows);
    sl::for_each(stream(), rows * lanes,
                 gpu::ReduceRowLane<Op, Formula>{formula, rows, columns, partials});
    sl::for_each(stream(), rows, gpu::CombineLanes<Op, Formula>{formula, partials, rows});
  }

  template <class Formula, class T>
  void sum_columns(Index rows, int columns, Formula const& formula, T* sums) {
    float* const partials = partials_for(columns);
    sl::for_each(stream(), Index{columns} * lanes,
                 gpu::SumColumnLane<Formula>{formula, rows, columns, partials});
    sl::for_each(stream(), columns,
                 gpu::CombineLanes<Sum, gpu::Store<T>>{{sums}, partials, columns});
  }

 private:
  /// It grows during the first pass over a full micro-batch, and never after.
  float* partials_for(Index count) {
    if (partials_.size() < count * lanes) partials_ = {count * lanes, stream(), world_.allocator()};
    return partials_.data();
  }

  sl::Group<Place> world_;
  gpu::Multiplier multiplier_;
  sl::Buffer<float, Place> partials_;
};

}  // namespace lm
