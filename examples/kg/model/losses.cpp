#include <algorithm>
#include <cmath>

#include "common/exponential.hpp"
#include "common/vectorised.hpp"
#include "kg/model/losses.hpp"

namespace kg {
namespace {

/// The sum of log(1 + e^z), where z = scale (x - shift). It leaves `slope` times each sigmoid.
float take_softplus(float* x, Index n, float shift, float scale, float slope) {
  constexpr Index run = 96;  // so many factors of at most 2 share one logarithm
  float sum = 0;
  for (Index first = 0; first < n; first += run) {
    Index const end = std::min(first + run, n);
    float product = 1;
#pragma omp simd reduction(+ : sum) reduction(* : product)
    for (Index i = first; i < end; ++i) {
      float const z = scale * (x[i] - shift);
      float const small = examples::exponential(-std::abs(z));
      sum += z > 0 ? z : 0;
      product *= 1 + small;
      x[i] = slope * (z > 0 ? 1 : small) / (1 + small);
    }
    sum += std::log(product);
  }
  return sum;
}

float take_bce(float* x, Index n, float scale, float weight) {
  float const each = weight / static_cast<float>(n);
  return each * (take_softplus(x, 1, 0, -scale, -each * scale) +
                 take_softplus(x + 1, n - 1, 0, scale, each * scale));
}

float take_bpr(float* x, Index n, float scale, float weight) {
  float const each = weight / static_cast<float>(std::max<Index>(n - 1, 1));
  float const loss = each * take_softplus(x + 1, n - 1, x[0], scale, each * scale);
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (Index i = 1; i < n; ++i) sum += x[i];
  x[0] = -sum;
  return loss;
}

float take_infonce(float* x, Index n, float scale, float weight) {
  float highest = x[0];
#pragma omp simd reduction(max : highest)
  for (Index i = 0; i < n; ++i) highest = x[i] > highest ? x[i] : highest;
  float const positive = scale * (x[0] - highest);
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (Index i = 0; i < n; ++i) {
    x[i] = examples::exponential(scale * (x[i] - highest));
    sum += x[i];
  }
  float const slope = weight * scale / sum;
  for (Index i = 0; i < n; ++i) x[i] *= slope;
  x[0] -= weight * scale;
  return weight * (std::log(sum) - positive);
}

}  // namespace

float take_loss(Loss loss, std::span<float> scores, float temperature, float weight) {
  float result = 0;
  auto const loop = [&](sl::Range all) {
    float const scale = 1 / temperature;
    if (loss == Loss::bce) result = take_bce(scores.data(), all.end, scale, weight);
    if (loss == Loss::bpr) result = take_bpr(scores.data(), all.end, scale, weight);
    if (loss == Loss::infonce) result = take_infonce(scores.data(), all.end, scale, weight);
  };
  examples::run_vectorised(loop, {0, std::ssize(scores)});
  return result;
}

}  // namespace kg
