#pragma once

#include <shardlib/optim/matrix_optimizer.hpp>

#include "support/harness.hpp"

// A matrix product for any back end, whose bits depend on nothing but its operands.

namespace test {

struct MultiplyElement {
  sl::MatrixProduct p;

  SHARDLIB_HOST_DEVICE void operator()(Index i) const {
    Index const row = i / p.columns;
    Index const column = i % p.columns;
    float sum = 0;
    for (Index k = 0; k < p.depth; ++k) {
      sum += p.a[p.a_is_transposed ? k * p.rows + row : row * p.depth + k] *
             p.b[p.b_is_transposed ? column * p.depth + k : k * p.columns + column];
    }
    p.c[i] = sum;
  }
};

inline void multiply_plainly(sl::MatrixProduct const& product, Stream stream) {
  sl::for_each(stream, product.rows * product.columns, MultiplyElement{product});
}

}  // namespace test
