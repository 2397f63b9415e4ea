#pragma once

#include <library_types.h>

#include <cstddef>

namespace cuda_double {

/// A strided batch of column-major matrices, in the shape that the product sees.
struct Matrices {
  void const* data;
  cudaDataType type;
  int rows;
  int columns;
  int leading;
  bool transposed;
  long long stride;

  [[nodiscard]] int stored_rows() const { return transposed ? columns : rows; }
  [[nodiscard]] int stored_columns() const { return transposed ? rows : columns; }
  [[nodiscard]] std::byte const* start(int batch) const;
  /// From the first element of one matrix to its last.
  [[nodiscard]] std::size_t extent() const;
};

/// c = alpha a b + beta c, accumulated in fp32.
struct Gemm {
  Matrices a;
  Matrices b;
  Matrices c;
  float alpha;
  float beta;
  int batches;
  /// The inputs keep only the 10 bits of fraction that TF32 has.
  bool is_tf32;

  void run() const;
};

}  // namespace cuda_double
