#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#include "cuda_double/cublas/gemm.hpp"

namespace cuda_double {
namespace {

// The accumulators of a tile fill half of the baseline x86-64 vector registers.
constexpr std::ptrdiff_t tile_rows = 8;
constexpr std::ptrdiff_t tile_columns = 4;

using Tile = std::array<std::array<float, tile_rows>, tile_columns>;

std::ptrdiff_t size_of(cudaDataType type) { return type == CUDA_R_32F ? 4 : 2; }

template <class Visitor>
void with_elements(Matrices const& matrices, int batch, Visitor visit) {
  auto* const start = const_cast<std::byte*>(matrices.start(batch));
  if (matrices.type == CUDA_R_16BF) return visit(reinterpret_cast<__nv_bfloat16*>(start));
  if (matrices.type == CUDA_R_16F) return visit(reinterpret_cast<__half*>(start));
  return visit(reinterpret_cast<float*>(start));
}

/// Widens a matrix into zero-padded panels of `Width` rows, each contiguous along the columns.
template <std::ptrdiff_t Width>
std::vector<float> pack(Matrices const& matrices, int batch) {
  std::ptrdiff_t const depth = matrices.columns;
  std::ptrdiff_t const row_step = matrices.transposed ? matrices.leading : 1;
  std::ptrdiff_t const column_step = matrices.transposed ? 1 : matrices.leading;
  std::vector<float> panels((matrices.rows + Width - 1) / Width * Width * depth);
  with_elements(matrices, batch, [&](auto const* elements) {
    for (std::ptrdiff_t row = 0; row < matrices.rows; ++row) {
      std::ptrdiff_t const first = row / Width * Width * depth + row % Width;
      for (std::ptrdiff_t k = 0; k < depth; ++k) {
        panels[first + k * Width] = static_cast<float>(elements[row * row_step + k * column_step]);
      }
    }
  });
  return panels;
}

void round_to_tf32(std::vector<float>& values) {
  for (float& value : values) {
    if (!std::isfinite(value)) continue;
    value = std::bit_cast<float>((std::bit_cast<std::uint32_t>(value) + 0x1000) & ~0x1fffU);
  }
}

Matrices transpose(Matrices matrices) {
  std::swap(matrices.rows, matrices.columns);
  matrices.transposed = !matrices.transposed;
  return matrices;
}

Tile multiply_panels(float const* a, float const* b, std::ptrdiff_t depth) {
  using Lanes [[gnu::vector_size(16)]] = float;
  Lanes sums[tile_columns][2] = {};
  for (std::ptrdiff_t k = 0; k < depth; ++k) {
    Lanes upper;
    Lanes lower;
    std::memcpy(&upper, a + k * tile_rows, sizeof upper);
    std::memcpy(&lower, a + k * tile_rows + 4, sizeof lower);
    for (std::ptrdiff_t column = 0; column < tile_columns; ++column) {
      sums[column][0] += upper * b[k * tile_columns + column];
      sums[column][1] += lower * b[k * tile_columns + column];
    }
  }
  Tile tile;
  std::memcpy(&tile, sums, sizeof tile);
  return tile;
}

template <class T>
void store(Gemm const& gemm, Tile const& tile, T* c, std::ptrdiff_t top, std::ptrdiff_t left) {
  for (std::ptrdiff_t j = 0; j < std::min(tile_columns, gemm.c.columns - left); ++j) {
    for (std::ptrdiff_t i = 0; i < std::min(tile_rows, gemm.c.rows - top); ++i) {
      T& element = c[(left + j) * gemm.c.leading + top + i];
      float const product = gemm.alpha * tile[j][i];
      element = T{gemm.beta == 0 ? product : product + gemm.beta * static_cast<float>(element)};
    }
  }
}

}  // namespace

std::byte const* Matrices::start(int batch) const {
  return static_cast<std::byte const*>(data) + batch * stride * size_of(type);
}

std::size_t Matrices::extent() const {
  if (rows == 0 || columns == 0) return 0;
  return (std::ptrdiff_t{leading} * (stored_columns() - 1) + stored_rows()) * size_of(type);
}

void Gemm::run() const {
  std::ptrdiff_t const depth = a.columns;
  for (int batch = 0; batch < batches; ++batch) {
    auto a_panels = pack<tile_rows>(a, batch);
    auto b_panels = pack<tile_columns>(transpose(b), batch);
    if (is_tf32) {
      round_to_tf32(a_panels);
      round_to_tf32(b_panels);
    }
    with_elements(c, batch, [&](auto* elements) {
      for (std::ptrdiff_t top = 0; top < c.rows; top += tile_rows) {
        for (std::ptrdiff_t left = 0; left < c.columns; left += tile_columns) {
          Tile const tile =
              multiply_panels(a_panels.data() + top * depth, b_panels.data() + left * depth, depth);
          store(*this, tile, elements, top, left);
        }
      }
    });
  }
}

}  // namespace cuda_double
