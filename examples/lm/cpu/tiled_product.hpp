#pragma once

#include <shardlib/device/buffer.hpp>

#include <oneapi/dnnl/dnnl.hpp>

#include <algorithm>

#include "lm/cpu/loops.hpp"

namespace lm::cpu {

/// Multiplies 16-bit matrices through oneDNN's fp32 product. It widens a tile at a time, so the
/// fp32 values never leave the cache.
class TiledProduct {
 public:
  template <class In, class Out>
  void multiply(Product const& p, In const* a, In const* b, Out* c) {
    for (Index i = 0; i < p.count; ++i) {
      Strided<In const> const left =
          stored(a + i * p.rows * p.depth, p.rows, p.depth, p.a_is_transposed);
      Strided<In const> const right =
          stored(b + i * p.depth * p.columns, p.depth, p.columns, p.b_is_transposed);
      Strided<Out> const result = stored(c + i * p.rows * p.columns, p.rows, p.columns, false);
      for (Index row = 0; row < p.rows; row += side) {
        for (Index column = 0; column < p.columns; column += side) {
          multiply_tile(left, right, result.tile(row, column, side, side), row, column, p.depth);
        }
      }
    }
  }

 private:
  // The fastest on a Zen 3, by `bench/run gpt`.
  static constexpr Index side = 768;
  static constexpr Index depth_step = 256;
  /// Rows that lie a multiple of 1 KiB apart share cache sets, which can halve oneDNN's speed.
  static constexpr Index pitch = side + 16;

  /// A matrix as it lies in memory, where a transposed one has its columns as lines.
  template <class T>
  struct Strided {
    T* data;
    Index lines;
    Index length;
    Index stride;
    bool is_transposed;

    [[nodiscard]] Strided tile(Index row, Index column, Index rows, Index columns) const {
      if (is_transposed) {
        std::swap(row, column);
        std::swap(rows, columns);
      }
      return {data + row * stride + column, std::min(rows, lines - row),
              std::min(columns, length - column), stride, is_transposed};
    }
    [[nodiscard]] char letter() const { return is_transposed ? 'T' : 'N'; }
  };

  template <class T>
  static Strided<T> stored(T* data, Index rows, Index columns, bool is_transposed) {
    if (is_transposed) std::swap(rows, columns);
    return {data, rows, columns, columns, is_transposed};
  }

  template <class From, class To>
  static void convert(From const* from, Index from_stride, To* to, Index to_stride, Index lines,
                      Index length) {
    auto const loop = [=](sl::Range part) {
      for (Index line = part.begin; line < part.end; ++line) {
        LM_INDEPENDENT_ITERATIONS
        for (Index i = 0; i < length; ++i)
          to[line * to_stride + i] = To(static_cast<float>(from[line * from_stride + i]));
      }
    };
    run_vectorised(loop, {0, lines});
  }

  template <class In, class Out>
  void multiply_tile(Strided<In const> const& left, Strided<In const> const& right,
                     Strided<Out> const& result, Index row, Index column, Index depth) {
    float* const wide_a = tiles_.data();
    float* const wide_b = wide_a + side * pitch;
    float* const sums = wide_b + side * pitch;
    for (Index done = 0; done < depth; done += depth_step) {
      auto const a = left.tile(row, done, side, depth_step);
      auto const b = right.tile(done, column, depth_step, side);
      convert(a.data, a.stride, wide_a, pitch, a.lines, a.length);
      convert(b.data, b.stride, wide_b, pitch, b.lines, b.length);
      dnnl::error::wrap_c_api(dnnl_sgemm(a.letter(), b.letter(), result.lines, result.length,
                                         std::min(depth - done, Index{depth_step}), 1, wide_a,
                                         pitch, wide_b, pitch, done == 0 ? 0 : 1, sums, pitch),
                              "oneDNN could not multiply a tile");
    }
    convert(sums, pitch, result.data, result.stride, result.lines, result.length);
  }

  sl::Buffer<float> tiles_{3 * side * pitch, sl::Cpu::StreamRef{}};
};

}  // namespace lm::cpu
