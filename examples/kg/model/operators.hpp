#pragma once

#include <algorithm>
#include <cmath>

#include "kg/model/config.hpp"

// Formulas on vectors of `n` floats. Each backward one adds to its gradients.

namespace kg {

inline float dot(float const* a, float const* b, Index n) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (Index i = 0; i < n; ++i) sum += a[i] * b[i];
  return sum;
}

inline void add_scaled(float* sum, float scale, float const* x, Index n) {
#pragma omp simd
  for (Index i = 0; i < n; ++i) sum[i] += scale * x[i];
}

/// Adds a times b, or with a `sign` of -1 a times the conjugate of b.
inline void add_complex_product(float* sum, float const* a, float const* b, float sign, Index n) {
  Index const half = n / 2;
#pragma omp simd
  for (Index i = 0; i < half; ++i) {
    sum[i] += a[i] * b[i] - sign * a[half + i] * b[half + i];
    sum[half + i] += a[half + i] * b[i] + sign * a[i] * b[half + i];
  }
}

inline void apply(Operator op, float const* r, float const* x, float* y, Index n) {
  switch (op) {
    case Operator::identity:
      std::copy_n(x, n, y);
      return;
    case Operator::translation:
      for (Index i = 0; i < n; ++i) y[i] = x[i] + r[i];
      return;
    case Operator::diagonal:
      for (Index i = 0; i < n; ++i) y[i] = x[i] * r[i];
      return;
    case Operator::complex:
      std::fill_n(y, n, 0);
      return add_complex_product(y, x, r, 1, n);
    case Operator::linear:
      std::fill_n(y, n, 0);
      for (Index i = 0; i < n; ++i) add_scaled(y, x[i], r + i * n, n);
  }
}

inline void apply_backward(Operator op, float const* r, float const* x, float const* dy, float* dr,
                           float* dx, Index n) {
  switch (op) {
    case Operator::translation:
      add_scaled(dr, 1, dy, n);
      [[fallthrough]];
    case Operator::identity:
      return add_scaled(dx, 1, dy, n);
    case Operator::diagonal:
      for (Index i = 0; i < n; ++i) dx[i] += dy[i] * r[i];
      for (Index i = 0; i < n; ++i) dr[i] += dy[i] * x[i];
      return;
    case Operator::complex:
      add_complex_product(dx, dy, r, -1, n);
      return add_complex_product(dr, dy, x, -1, n);
    case Operator::linear:
      for (Index i = 0; i < n; ++i) {
        dx[i] += dot(dy, r + i * n, n);
        add_scaled(dr + i * n, x[i], dy, n);
      }
  }
}

/// N3: `weight` times the sum of cubed moduli. It also adds its gradient.
inline float n3_penalty(float weight, bool is_complex, float const* x, float* dx, Index n) {
  float sum = 0;
  if (!is_complex) {
#pragma omp simd reduction(+ : sum)
    for (Index i = 0; i < n; ++i) {
      sum += std::abs(x[i]) * x[i] * x[i];
      dx[i] += 3 * weight * std::abs(x[i]) * x[i];
    }
    return weight * sum;
  }
  Index const half = n / 2;
#pragma omp simd reduction(+ : sum)
  for (Index i = 0; i < half; ++i) {
    float const modulus = std::sqrt(x[i] * x[i] + x[half + i] * x[half + i]);
    sum += modulus * modulus * modulus;
    dx[i] += 3 * weight * modulus * x[i];
    dx[half + i] += 3 * weight * modulus * x[half + i];
  }
  return weight * sum;
}

}  // namespace kg
