#pragma once

#include <shardlib/tensor/model.hpp>

#include <optional>
#include <vector>

#include "llama/model/config.hpp"
#include "lm/model/stages.hpp"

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
  /// The gate and what it lets through, fused. Both layers are stacked by expert, if there are any.
  Layer perceptron_in;
  Layer perceptron_out;
  /// It scores the experts for each token.
  std::optional<sl::TensorId> router{};
};

/// The model's tensors. But for the fused ones, they have the names that transformers gives them.
class Tensors {
 public:
  static constexpr std::string_view prefix = "model.";
  static constexpr std::string_view block_prefix = "model.layers.";

  /// A model that `is_loaded` from files skips the drawing of random values.
  Tensors(Config const& config, bool is_loaded);

  /// Lays the model out along `tensor_axis`, along `expert_axis` if it has experts, and along
  /// `pipeline_axis` if it has several stages.
  /// @throws sl::UsageError if it cannot be cut into so many stages or grains.
  void place(bool sequence_parallel, int stages = 1, int grains = 0);

  sl::Model<> model;
  sl::TensorId token_embedding;
  std::vector<Block> blocks;
  sl::TensorId final_norm;
  /// The same as `token_embedding` in a tied model.
  sl::TensorId output;

 private:
  void split_tensors();
  void mark_partial_gradients(bool sequence_parallel);
  void assign(Stages const& stages);

  Config config_;
};

/// One grain's part of each layer. Any of it but the key-value heads may be empty.
struct Grain {
  Grain(Config config, int number, int count);

  sl::Range heads;
  int kv_heads;
  /// Of the queries, keys and values together.
  int fused_width;
  int inner_width;
  sl::Range vocabulary;
};

}  // namespace lm::llama
