#pragma once

#include <shardlib/tensor/model.hpp>

#include <vector>

#include "gpt/model/config.hpp"

namespace lm::gpt {

/// A linear layer, whose weight is [inputs, outputs], or a layer norm.
struct Layer {
  sl::TensorId weight;
  sl::TensorId bias;
};

struct Block {
  Layer attention_norm;
  Layer attention_in;
  Layer attention_out;
  Layer perceptron_norm;
  Layer perceptron_in;
  Layer perceptron_out;
};

/// GPT-2's tensors, under the names that transformers gives them.
struct Tensors {
  static constexpr std::string_view prefix = "transformer.";
  static constexpr std::string_view block_prefix = "transformer.h.";

  /// A model that `is_loaded` from files skips the drawing of random values.
  Tensors(Config const& config, bool is_loaded);

  sl::Model<> model;
  sl::TensorId token_embedding;
  sl::TensorId position_embedding;
  std::vector<Block> blocks;
  Layer final_norm;
  /// The same as `token_embedding` in a tied model.
  sl::TensorId output;
};

}  // namespace lm::gpt
