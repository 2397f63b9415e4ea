#pragma once

#include <shardlib/core/random.hpp>

#include "lm/engine/device.hpp"

// Formulas on row-major arrays of `width` columns.

namespace lm {

template <class T>
struct Read {
  T const* values;
  int width;

  SHARDLIB_INLINE auto operator()(Index row) const {
    return [in = values + row * width](int column) -> float { return in[column]; };
  }
};

template <class From, class To>
struct Cast {
  From const* from;
  To* to;
  int width;

  SHARDLIB_INLINE auto operator()(Index row) const {
    return [this, at = row * width](int column) {
      to[at + column] = To(static_cast<float>(from[at + column]));
    };
  }
};

/// `addend` is a bias if its stride is 0, and another array if it is the width.
template <class T>
struct Add {
  float* values;
  T const* addend;
  int addend_stride;
  int width;

  SHARDLIB_INLINE auto operator()(Index row) const {
    return [out = values + row * width, in = addend + row * addend_stride](int column) {
      out[column] += in[column];
    };
  }
};

/// Which rows of a larger array an array has: runs of `run` rows from `first` on, with `gap` rows
/// left out between them.
struct RowPlaces {
  Index first = 0;
  Index run = 1;
  Index gap = 0;

  SHARDLIB_INLINE Index operator()(Index row) const { return first + row + row / run * gap; }
};

/// One place where values are dropped. The backward pass draws the same mask again from the key.
struct Dropout {
  enum Site { embedding, probabilities, attention, perceptron };

  float rate = 0;
  sl::RandomKey key{};
  /// A value is dropped by its place in the whole activation, so no mask depends on how that is
  /// split.
  RowPlaces rows{};

  [[nodiscard]] Dropout at(int layer, Site site, RowPlaces const& own = {}) const {
    return {rate, key.fork(layer).fork(site), own};
  }
};

template <class T>
struct Drop {
  T* values;
  Dropout dropout;
  int width;

  SHARDLIB_INLINE auto operator()(Index row) const {
    return [this, at = row * width, place = dropout.rows(row) * width](int column) {
      bool const is_kept = dropout.key.uniform(place + column) >= dropout.rate;
      values[at + column] = T(is_kept ? values[at + column] / (1 - dropout.rate) : 0.F);
    };
  }
};

template <class Device, class T>
void drop(Device& device, Dropout const& dropout, T* values, Index rows, int width) {
  if (dropout.rate > 0) device.map(rows, width, Drop<T>{values, dropout, width});
}

}  // namespace lm
