#pragma once

#include <shardlib/core/lane_group.hpp>
#include <shardlib/optim/matrix_optimizer.hpp>

#include <algorithm>

namespace shardlib::detail {

/// x = a x + b y, with the two factors in the kernel's memory.
struct Combine {
  float* x;
  float const* y;
  float const* factors;

  [[nodiscard]] SHARDLIB_INLINE bool is_aligned() const { return are_aligned(x, y); }

  template <class Pack>
  SHARDLIB_INLINE void apply(Index i) const {
    (Pack::load(x, i) * factors[0] + Pack::load(y, i) * factors[1]).store(x, i);
  }
};

/// Pairs of factors for `Combine`.
struct IterationFactors {
  float to_unit_norm[2];
  float its_square[2];
  float polynomial[2];
  float step[2];
};

/// The trace of the Gram matrix is the square of the Frobenius norm. Its diagonal is one row.
struct FindFactors {
  float const* gram;
  Index side;
  IterationFactors* factors;

  [[nodiscard]] SHARDLIB_INLINE static bool is_aligned() { return true; }

  template <class Pack>
  [[nodiscard]] SHARDLIB_INLINE Pack term(Index first) const {
    alignas(access_bytes) float diagonal[Pack::width];
    for (int i = 0; i < Pack::width; ++i) diagonal[i] = gram[(first + i) * (side + 1)];
    return Pack::load(diagonal, 0);
  }

  template <class Pack>
  SHARDLIB_INLINE void row(Index /*row*/) const {
    float trace = 0;
    sum_each_block<Pack>(*this, {0, side}, [&](float sum) { trace = ieee::add(trace, sum); });
    float const inverse = ieee::divide(1, trace > 1e-14F ? ieee::sqrt(trace) : 1e-7F);
    once<Pack>([&] {
      // The quintic of Jordan and others, which PyTorch uses too.
      *factors = {
          {inverse, 0}, {ieee::multiply(inverse, inverse), 0}, {-4.775F, 2.0315F}, {3.4445F, 1}};
    });
  }
};

/// The floats that `orthogonalise` works in: a product, the Gram matrix and the factors. Each
/// starts on a whole block, as the matrix does.
inline Index newton_schulz_scratch(Shape const& shape) {
  Index const side = std::min(shape[0], shape[1]);
  return round_up(shape.numel(), block_size) + round_up(side * side, block_size) + block_size;
}

/// Brings a matrix's singular values near 1, in place.
template <class Place>
void orthogonalise(WholeMatrix<Place> const& matrix, int steps) {
  auto const& [x, rows, columns, product, multiply, stream] = matrix;
  bool const is_tall = rows > columns;
  Index const side = std::min(rows, columns);
  float* const gram = product + round_up(rows * columns, block_size);
  auto* const factors =
      reinterpret_cast<IterationFactors*>(gram + round_up(side * side, block_size));
  auto const combine = [&](Index count, float* to, float const* other, float const* pair) {
    shardlib::for_each_pack(matrix.stream, count, Combine{to, other, pair});
  };
  for (int step = 0; step < steps; ++step) {
    multiply({side, side, std::max(rows, columns), x, is_tall, x, !is_tall, gram}, stream);
    if (step == 0) {
      Loops<Place>::for_each_row(stream, 1, FindFactors{gram, side, factors});
      combine(rows * columns, x, x, factors->to_unit_norm);
      combine(side * side, gram, gram, factors->its_square);
    }
    multiply({side, side, side, gram, false, gram, false, product}, stream);
    combine(side * side, gram, product, factors->polynomial);
    multiply({rows, columns, side, is_tall ? x : gram, false, is_tall ? gram : x, false, product},
             stream);
    combine(rows * columns, x, product, factors->step);
  }
}

}  // namespace shardlib::detail
