#pragma once

#include <shardlib/core/dtype.hpp>
#include <shardlib/core/error.hpp>
#include <shardlib/core/view.hpp>

#include <compare>
#include <cstdint>
#include <limits>
#include <span>
#include <type_traits>

// What the engine asks of a device. `CpuDevice` and `CudaDevice` each have `Place`, `stream()`,
// `row_alignment`, to which the longest rows are best padded, and:
//
//   multiply(product, a, b, c)               c = a b
//   map(rows, columns, formula)              calls formula(row)(column)
//   reduce_rows<Op>(rows, columns, formula)  combines formula(row)(column) along each row, then
//                                            calls formula.finish(row, result)
//   sum_columns(rows, columns, formula, out) out[column] = the sum of formula(row)(column)
//
// A formula does what a row's elements share, and returns the function for one of them. A CPU
// vectorises that function, and a GPU shares a row among threads. Every sum has a fixed order.
//
// A formula may say that a row has only `live_columns(row)`. A device may then leave the others out
// of a reduction, and in a map call `blank(row)(column)` for them, which has the same result.

namespace lm {

using sl::Index;

/// A row is reduced as this many interleaved partial results, which are then combined.
inline constexpr int lanes = 64;

template <class Formula>
concept HasDeadColumns = requires(Formula const& formula) { formula.live_columns(Index{}); };

struct Division {
  Index quotient;
  Index remainder;
};

/// Divides the number of a row. A GPU takes several times as long over 64 bits.
SHARDLIB_INLINE Division divide(Index row, Index divisor) {
  auto const a = static_cast<std::uint32_t>(row);
  auto const b = static_cast<std::uint32_t>(divisor);
  return {a / b, a % b};
}

/// A device calls this for its rows, so that `divide` holds.
inline void require_32_bit(Index rows) {
  if (rows <= std::numeric_limits<std::uint32_t>::max()) return;
  throw sl::ShapeError("an array has ", rows, " rows, which is too many. Lower --micro-batch.");
}

struct Sum {
  static constexpr float identity = 0;
  SHARDLIB_INLINE static float combine(float a, float b) { return a + b; }
};

struct Max {
  static constexpr float identity = -3.4e38F;
  SHARDLIB_INLINE static float combine(float a, float b) { return a > b ? a : b; }
};

struct ProductOptions {
  /// The unused elements after each row of `c`.
  Index c_padding = 0;
  /// fp32 inputs may be rounded to TF32.
  bool may_round = false;
};

/// `count` products of row-major matrices, [rows, depth] by [depth, columns], summed in fp32.
struct Product {
  Index count;
  Index rows;
  Index columns;
  Index depth;
  bool a_is_transposed;
  bool b_is_transposed;
  sl::DType input;
  /// The input's, or fp32.
  sl::DType output;
  /// The unused elements after each stored row. There are none if `row_alignment` is 1.
  /// @{
  Index a_padding = 0;
  Index c_padding = 0;
  /// @}
  bool may_round = false;

  // NOLINTNEXTLINE(modernize-use-nullptr): the 0 is in the compiler's own comparison
  friend auto operator<=>(Product const&, Product const&) = default;
};

/// `count` matrices, one after another.
template <class T>
struct Matrix {
  T const* data;
  Index rows;
  Index columns;
  Index count = 1;
  bool is_transposed = false;
  /// The unused elements after each stored row. Only the left factor of a product may have any.
  Index padding = 0;

  [[nodiscard]] Matrix transposed() const {
    return {data, columns, rows, count, !is_transposed, padding};
  }
};

template <class T>
Matrix<T> matrix(sl::TensorView<T const> const& tensor) {
  return {tensor.data(), tensor.shape()[0], tensor.shape()[1]};
}

template <class T>
std::span<T> array(T* data, Index count) {
  return {data, static_cast<std::size_t>(count)};
}

template <class Device, class T>
void zero(Device& device, T* data, Index count) {
  if (count > 0) Device::Place::zero(data, count * sizeof(T), device.stream());
}

/// Any size may be 0, as where a rank's share of a tensor is empty.
template <class Device, class T, class Out>
void multiply(Device& device, Matrix<T> const& a, Matrix<T> const& b, Out* c,
              ProductOptions const& options = {}) {
  Index const results = a.count * a.rows * (b.columns + options.c_padding);
  if (results == 0 || a.columns == 0) return zero(device, c, results);
  device.multiply(
      {a.count, a.rows, b.columns, a.columns, a.is_transposed, b.is_transposed, sl::dtype_of<T>,
       sl::dtype_of<Out>, a.padding, options.c_padding, options.may_round},
      a.data, b.data, c);
}

}  // namespace lm
