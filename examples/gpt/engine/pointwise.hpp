#pragma once

#include <shardlib/core/random.hpp>

#include "gpt/engine/device.hpp"
#include "gpt/engine/math.hpp"

// Formulas on row-major arrays of `width` columns.

namespace gpt {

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

template <class T>
struct Activate {
  T const* input;
  T const* bias;
  T* output;
  int width;

  SHARDLIB_INLINE auto operator()(Index row) const {
    return [this, at = row * width](int column) {
      output[at + column] = T(Gelu::value(input[at + column] + bias[column]));
    };
  }
};

template <class T>
struct ActivateBackward {
  T const* input;
  T const* bias;
  float const* output_gradient;
  T* input_gradient;
  int width;

  SHARDLIB_INLINE auto operator()(Index row) const {
    return [this, at = row * width](int column) {
      float const slope = Gelu::slope(input[at + column] + bias[column]);
      input_gradient[at + column] = T(slope * output_gradient[at + column]);
    };
  }
};

/// One place where values are dropped. The backward pass draws the same mask again from the key.
struct Dropout {
  float rate = 0;
  sl::RandomKey key{};

  [[nodiscard]] Dropout fork(Index index) const { return {rate, key.fork(index)}; }
};

template <class T>
struct Drop {
  T* values;
  Dropout dropout;
  int width;

  SHARDLIB_INLINE auto operator()(Index row) const {
    return [this, at = row * width](int column) {
      bool const is_kept = dropout.key.uniform(at + column) >= dropout.rate;
      values[at + column] = T(is_kept ? values[at + column] / (1 - dropout.rate) : 0.F);
    };
  }
};

template <class Device, class T>
void drop(Device& device, Dropout const& dropout, T* values, Index rows, int width) {
  if (dropout.rate > 0) device.map(rows, width, Drop<T>{values, dropout, width});
}

}  // namespace gpt
