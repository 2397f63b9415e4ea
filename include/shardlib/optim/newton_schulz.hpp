#pragma once

#include <shardlib/comm/group.hpp>
#include <shardlib/kernels/muon.hpp>

#include <array>
#include <cmath>
#include <functional>

namespace shardlib {

/// c = a b, of dense row-major fp32 matrices in the placement's memory. `c` overlaps neither.
struct MatrixProduct {
  /// @{
  /// `c` is `rows` by `columns`, and each of its elements sums `depth` products.
  Index rows;
  Index columns;
  Index depth;
  /// @}
  float const* a;        ///< `rows` by `depth`, unless it is stored transposed.
  bool a_is_transposed;  ///< Then it is `depth` by `rows` in memory.
  float const* b;        ///< `depth` by `columns`, unless it is stored transposed.
  bool b_is_transposed;  ///< Then it is `columns` by `depth` in memory.
  float* c;              ///< It is overwritten.
};

/// The engine's matrix product, which it queues on the stream: cuBLAS or oneDNN, say.
template <class Place>
using Multiplier = std::function<void(MatrixProduct const&, StreamRef<Place>)>;

namespace detail {

/// Pairs of factors for `Combine`.
struct IterationFactors {
  float to_unit_norm[2];
  float its_square[2];
  float polynomial[2];
  float step[2];
};

/// The trace of the Gram matrix is the square of the Frobenius norm.
struct FindFactors {
  float const* gram;
  Index side;
  IterationFactors* factors;

  SHARDLIB_HOST_DEVICE void operator()(Index /*thread*/) const {
    float trace = 0;
    for (Index i = 0; i < side; ++i) trace = ieee::add(trace, gram[i * side + i]);
    float const inverse = ieee::divide(1, trace > 1e-14F ? ieee::sqrt(trace) : 1e-7F);
    // The quintic of Jordan and others, which PyTorch uses too.
    *factors = {
        {inverse, 0}, {ieee::multiply(inverse, inverse), 0}, {-4.775F, 2.0315F}, {3.4445F, 1}};
  }
};

/// Brings a matrix's singular values near 1, in place.
template <class Place>
class NewtonSchulz {
 public:
  /// For matrices of up to `elements`, whose shorter side is up to `side`.
  NewtonSchulz(Group<Place> const& group, Index elements, Index side, Multiplier<Place> multiply,
               int steps)
      : multiply_{std::move(multiply)},
        steps_{steps},
        product_{local_buffer<float>(group, elements)},
        gram_{local_buffer<float>(group, side * side)},
        factors_{local_buffer<IterationFactors>(group, 1)} {}

  void operator()(float* x, Index rows, Index columns, StreamRef<Place> stream) const {
    bool const is_tall = rows > columns;
    Index const side = std::min(rows, columns);
    float* const gram = gram_.data();
    float* const product = product_.data();
    IterationFactors* const factors = factors_.data();
    auto const combine = [&](Index count, float* to, float const* other, float const* pair) {
      Loops<Place>::for_each_pack(stream, count, Combine{to, other, pair});
    };
    for (int step = 0; step < steps_; ++step) {
      multiply_({side, side, std::max(rows, columns), x, is_tall, x, !is_tall, gram}, stream);
      if (step == 0) {
        shardlib::for_each(stream, 1, FindFactors{gram, side, factors});
        combine(rows * columns, x, x, factors->to_unit_norm);
        combine(side * side, gram, gram, factors->its_square);
      }
      multiply_({side, side, side, gram, false, gram, false, product}, stream);
      combine(side * side, gram, product, factors->polynomial);
      multiply_(
          {rows, columns, side, is_tall ? x : gram, false, is_tall ? gram : x, false, product},
          stream);
      combine(rows * columns, x, product, factors->step);
    }
  }

 private:
  Multiplier<Place> multiply_;
  int steps_;
  Buffer<float, Place> product_;
  Buffer<float, Place> gram_;
  Buffer<IterationFactors, Place> factors_;
};

}  // namespace detail
}  // namespace shardlib
