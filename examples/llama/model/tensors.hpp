#pragma once

#include <shardlib/tensor/model.hpp>

#include <optional>
#include <vector>

#include "llama/model/config.hpp"

namespace lm::llama {

/// A linear layer, whose weight is [outputs, inputs].
struct Layer {
  sl::TensorId weight;
  std::optional<sl::TensorId> bias;
};

struct Block {
  sl::TensorId attention_norm;
  /// The queries, keys and values, fused.
  Layer attention_in;
  /// For the queries and then the keys, or none.
  std::vector<sl::TensorId> head_norms;
  Layer attention_out;
  sl::TensorId perceptron_norm;
  /// The gate and what it lets through, fused.
  Layer perceptron_in;
  Layer perceptron_out;
};

/// The model's tensors. But for the fused ones, they have the names that transformers gives them.
class Tensors {
 public:
  static constexpr std::string_view prefix = "model.";
  static constexpr std::string_view block_prefix = "model.layers.";

  /// A model that `is_loaded` from files skips the drawing of random values.
  Tensors(Config const& config, bool is_loaded);

  /// Lays the model out along `tensor_axis`.
  void place(bool sequence_parallel);

  sl::Model<> model;
  sl::TensorId token_embedding;
  std::vector<Block> blocks;
  sl::TensorId final_norm;
  /// The same as `token_embedding` in a tied model.
  sl::TensorId output;

 private:
  Config config_;
};

/// What one place on the tensor axis works on. Any of it but the key-value heads may be empty.
struct Share {
  Share(Config config, int place, int places);

  sl::Range heads;
  int kv_heads;
  int inner_width;
  sl::Range vocabulary;
};

}  // namespace lm::llama
