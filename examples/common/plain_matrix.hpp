#pragma once

#include <shardlib/core/view.hpp>

#include <vector>

// Matrix products by the textbook's loop, for the short examples.

namespace plain {

using sl::Index;

struct Matrix {
  float const* data;
  Index rows;
  Index columns;
  Index row_step = columns;
  Index column_step = 1;

  [[nodiscard]] Matrix t() const { return {data, columns, rows, column_step, row_step}; }
  float operator()(Index i, Index j) const { return data[i * row_step + j * column_step]; }
};

inline Matrix whole(sl::TensorView<float const> w) {
  return {w.data(), w.shape()[0], w.shape()[1]};
}

inline std::vector<float> operator*(Matrix const& a, Matrix const& b) {
  std::vector<float> product(a.rows * b.columns);
  for (Index at = 0; at < std::ssize(product); ++at) {
    for (Index k = 0; k < a.columns; ++k)
      product[at] += a(at / b.columns, k) * b(k, at % b.columns);
  }
  return product;
}

}  // namespace plain
