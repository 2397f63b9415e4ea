#pragma once

#include <shardlib/parallel/activation_key.hpp>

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

struct Join {
  float const* first;
  float const* second;
  float* sum;
  int width;

  SHARDLIB_INLINE auto operator()(Index row) const {
    return [this, at = row * width](int column) {
      sum[at + column] = first[at + column] + second[at + column];
    };
  }
};

/// One place where values are dropped. The backward pass draws the same mask again from the key.
struct Dropout {
  enum Site { embedding, probabilities, attention, perceptron };

  float rate;
  sl::ActivationKey key;
};

/// All the dropout of one micro-batch.
struct Dropouts {
  float rate = 0;
  sl::RandomKey key{};

  [[nodiscard]] Dropout at(int layer, Dropout::Site site) const {
    return {rate, sl::ActivationKey{key.fork(layer).fork(site)}};
  }

  /// For a rank that holds only a run of one dimension. It drops what the whole would.
  [[nodiscard]] Dropout at(int layer, Dropout::Site site, sl::Shape const& whole, int dim,
                           sl::Range held) const {
    return {rate, {key.fork(layer).fork(site), whole, dim, held}};
  }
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

}  // namespace lm
