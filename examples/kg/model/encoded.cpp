#include <shardlib/core/error.hpp>

#include <oneapi/dnnl/dnnl.h>

#include "common/openmp.hpp"
#include "common/vectorised.hpp"
#include "kg/model/encoded.hpp"
#include "kg/model/operators.hpp"

namespace kg {
namespace {

struct Operand {
  float const* data;
  Index pitch;
  char transposition = 'N';
};

/// c = scale a b + kept c, on one thread, because the bits depend on their number.
void multiply(Index rows, Index columns, Index depth, float scale, Operand a, Operand b, float kept,
              float* c, Index pitch) {
  if (rows == 0 || columns == 0 || depth == 0) return;
  omp_set_num_threads(1);
  dnnl_status_t const status = dnnl_sgemm(a.transposition, b.transposition, rows, columns, depth,
                                          scale, a.data, a.pitch, b.data, b.pitch, kept, c, pitch);
  if (status != dnnl_success)
    throw std::runtime_error{"oneDNN failed to multiply, with status " + std::to_string(status)};
}

float inverse_length(float squared_length) {
  return 1 / std::max(std::sqrt(squared_length), 1e-12F);
}

}  // namespace

void Encoded::encode(Side side, float const* weights, float const* entities,
                     std::vector<Index> relations) {
  side_ = side;
  weights_ = weights;
  entities_ = entities;
  relations_ = std::move(relations);
  Index const n = config_.width;
  values_.resize(size() * n);
  gradients_.assign(size() * n, 0);
  squared_lengths_.resize(size());
  auto const loop = [&](sl::Range rows) {
    for (Index row = rows.begin; row < rows.end; ++row) {
      float* const y = values_.data() + row * n;
      apply(config_.operators[side], weights + relations_[row] * config_.relation_size(side),
            entities + row * n, y, n);
      if (config_.similarity != Similarity::dot) squared_lengths_[row] = dot(y, y, n);
      if (config_.similarity != Similarity::cosine) continue;
      float const scale = inverse_length(squared_lengths_[row]);
      for (Index i = 0; i < n; ++i) y[i] *= scale;
    }
  };
  examples::run_vectorised(loop, {0, size()});
}

void Encoded::backward(float* weight_gradients, float* entity_gradients) {
  Index const n = config_.width;
  auto const loop = [&](sl::Range rows) {
    for (Index row = rows.begin; row < rows.end; ++row) {
      float* const dy = gradient(row);
      if (config_.similarity == Similarity::cosine) {
        add_scaled(dy, -dot(dy, value(row), n), value(row), n);
        float const scale = inverse_length(squared_lengths_[row]);
        for (Index i = 0; i < n; ++i) dy[i] *= scale;
      }
      Index const at = relations_[row] * config_.relation_size(side_);
      apply_backward(config_.operators[side_], weights_ + at, entities_ + row * n, dy,
                     weight_gradients + at, entity_gradients + row * n, n);
    }
  };
  examples::run_vectorised(loop, {0, size()});
}

// Minus the squared distance is 2 a b - a a - b b, so it too is a matrix product.

float Encoded::score(Index row, Encoded const& other, Index other_row) const {
  float const product = dot(value(row), other.value(other_row), config_.width);
  if (!is_euclidean()) return product;
  return 2 * product - squared_lengths_[row] - other.squared_lengths_[other_row];
}

void Encoded::score_backward(Index row, Encoded& other, Index other_row, float gradient) {
  float const scale = is_euclidean() ? 2 * gradient : gradient;
  add_scaled(this->gradient(row), scale, other.value(other_row), config_.width);
  add_scaled(other.gradient(other_row), scale, value(row), config_.width);
  if (!is_euclidean()) return;
  add_scaled(this->gradient(row), -scale, value(row), config_.width);
  add_scaled(other.gradient(other_row), -scale, other.value(other_row), config_.width);
}

void Encoded::score_all(sl::Range rows, Encoded const& other, float* scores, Index pitch) const {
  Index const n = config_.width;
  multiply(rows.size(), other.size(), n, is_euclidean() ? 2 : 1, {value(rows.begin), n},
           {other.value(0), n, 'T'}, 0, scores, pitch);
  for (Index i = 0; is_euclidean() && i < rows.size(); ++i) {
    float const own = squared_lengths_[rows.begin + i];
    for (Index j = 0; j < other.size(); ++j)
      scores[i * pitch + j] -= own + other.squared_lengths_[j];
  }
}

void Encoded::score_all_backward(sl::Range rows, Encoded& other, float const* gradients,
                                 Index pitch) {
  Index const n = config_.width;
  float const scale = is_euclidean() ? 2 : 1;
  multiply(rows.size(), n, other.size(), scale, {gradients, pitch}, {other.value(0), n}, 1,
           gradient(rows.begin), n);
  multiply(other.size(), n, rows.size(), scale, {gradients, pitch, 'T'}, {value(rows.begin), n}, 1,
           other.gradient(0), n);
  if (!is_euclidean()) return;
  std::vector<float> const ones(other.size(), 1);
  std::vector<float> column_sums(other.size());
  for (Index i = 0; i < rows.size(); ++i) {
    float const* const line = gradients + i * pitch;
    add_scaled(column_sums.data(), 1, line, other.size());
    add_scaled(gradient(rows.begin + i), -2 * dot(line, ones.data(), other.size()),
               value(rows.begin + i), n);
  }
  for (Index j = 0; j < other.size(); ++j)
    add_scaled(other.gradient(j), -2 * column_sums[j], other.value(j), n);
}

}  // namespace kg
