#pragma once

#include <shardlib/core/shape.hpp>

#include <span>
#include <vector>

#include "kg/model/config.hpp"

namespace kg {

/// Entities as one side's operator leaves them, ready to be compared, with their gradients. Under
/// the cosine they have a length of 1.
class Encoded {
 public:
  explicit Encoded(Config const& config) : config_{config} {}

  /// `entities` has a row for each of `relations`, and `weights` one for every relation there is.
  /// Both must last until `backward`.
  void encode(Side side, float const* weights, float const* entities, std::vector<Index> relations);

  /// Adds to gradients that are laid out like the `entities` and the `weights`.
  void backward(float* weight_gradients, float* entity_gradients);

  [[nodiscard]] Index size() const { return std::ssize(relations_); }

  [[nodiscard]] float score(Index row, Encoded const& other, Index other_row) const;
  void score_backward(Index row, Encoded& other, Index other_row, float gradient);

  /// Scores some rows against all of `other`'s. Their lines of `scores` are `pitch` apart.
  void score_all(sl::Range rows, Encoded const& other, float* scores, Index pitch) const;
  void score_all_backward(sl::Range rows, Encoded& other, float const* gradients, Index pitch);

 private:
  [[nodiscard]] float const* value(Index row) const { return values_.data() + row * config_.width; }
  [[nodiscard]] float* gradient(Index row) { return gradients_.data() + row * config_.width; }
  [[nodiscard]] bool is_euclidean() const { return config_.similarity == Similarity::euclidean; }

  Config config_;
  Side side_ = source;
  float const* weights_ = nullptr;
  float const* entities_ = nullptr;
  std::vector<Index> relations_;
  std::vector<float> values_;
  std::vector<float> gradients_;
  /// The rows' squared lengths before any scaling. The dot product has no use for them.
  std::vector<float> squared_lengths_;
};

}  // namespace kg
