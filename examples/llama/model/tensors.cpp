#include <string>

#include "llama/model/tensors.hpp"

namespace lm::llama {
namespace {

struct Declarer {
  sl::Model<>& model;
  Config const& config;
  bool is_loaded;

  [[nodiscard]] sl::TensorId drawn(std::string const& name, sl::Shape const& shape) const {
    return is_loaded ? model.add(name, shape, sl::init::Empty{})
                     : model.add(name, shape, sl::init::Normal{0, 0.02});
  }

  [[nodiscard]] sl::TensorId matrix(std::string const& name, Index rows, Index columns) const {
    return drawn(name + ".weight", {rows, columns});
  }

  [[nodiscard]] Layer linear(std::string const& name, Index outputs, Index inputs,
                             bool has_bias) const {
    Layer layer{matrix(name, outputs, inputs), std::nullopt};
    if (has_bias) layer.bias = model.add(name + ".bias", {outputs}, sl::init::Zeros{});
    return layer;
  }

  [[nodiscard]] sl::TensorId norm(std::string const& name, Index width) const {
    return model.add(name + ".weight", {width}, sl::init::Ones{});
  }

  [[nodiscard]] std::vector<sl::TensorId> head_norms(std::string const& name) const {
    if (!config.has_head_norms) return {};
    return {norm(name + ".q_norm", config.head_width), norm(name + ".k_norm", config.head_width)};
  }

  [[nodiscard]] Layer perceptron_layer(std::string const& block, char const* name, Index outputs,
                                       Index inputs) const {
    if (config.experts == 0)
      return linear(block + ".mlp." + name, outputs, inputs, config.has_perceptron_biases);
    return {drawn(block + ".mlp.experts." + name, {config.experts, outputs, inputs}), std::nullopt};
  }

  [[nodiscard]] std::optional<sl::TensorId> router(std::string const& block) const {
    if (config.experts == 0) return std::nullopt;
    return matrix(block + ".mlp.gate", config.experts, config.width);
  }

  [[nodiscard]] Block block(std::string const& name) const {
    Index const width = config.width;
    Index const inner = config.inner_width;
    Index const queries = config.heads * config.head_width;
    Index const keys = config.kv_heads * config.head_width;
    std::string const attention = name + ".self_attn";
    model.mark(name, block_kind);
    return {
        norm(name + ".input_layernorm", width),
        linear(attention + ".qkv_proj", queries + 2 * keys, width, config.has_attention_in_bias),
        head_norms(attention),
        linear(attention + ".o_proj", width, queries, config.has_attention_out_bias),
        norm(name + ".post_attention_layernorm", width),
        perceptron_layer(name, "gate_up_proj", 2 * inner, width),
        perceptron_layer(name, "down_proj", width, inner),
        router(name)};
  }
};

}  // namespace

Tensors::Tensors(Config const& config, bool is_loaded) : config_{config} {
  Declarer const declare{model, config, is_loaded};
  std::string const root{prefix};
  token_embedding = declare.matrix(root + "embed_tokens", config.vocabulary, config.width);
  for (int layer = 0; layer < config.layers; ++layer) {
    blocks.push_back(declare.block(std::string{block_prefix} + std::to_string(layer)));
  }
  final_norm = declare.norm(root + "norm", config.width);
  output = config.tied ? model.tie("lm_head.weight", token_embedding)
                       : declare.matrix("lm_head", config.vocabulary, config.width);
}

void Tensors::place(bool sequence_parallel, int stages, int grains) {
  require_grains(config_, grains);
  split_tensors();
  grains > 0 ? model.cut_into_grains(tensor_axis, grains)
             : mark_partial_gradients(sequence_parallel);
  if (stages > 1) assign({config_.layers, stages});
}

// A branch's first layer is split by its outputs and its second by its inputs, so nothing travels
// between the two. The second's bias is added after the sum, and stays replicated.
void Tensors::split_tensors() {
  sl::Segment const queries{config_.heads * config_.head_width, config_.head_width};
  auto const keys = sl::Segment::repeated(config_.kv_heads * config_.head_width);
  sl::Segment const inner{config_.inner_width};
  int const stacked = config_.experts > 0 ? 1 : 0;
  auto const split_outputs = [this](Layer const& layer, sl::Split const& split) {
    model.place(layer.weight, split);
    if (layer.bias) model.place(*layer.bias, split);
  };

  model.place(token_embedding, sl::Split{tensor_axis, 0});
  for (Block const& block : blocks) {
    split_outputs(block.attention_in, {tensor_axis, 0, {queries, keys, keys}, config_.kv_heads});
    model.place(block.attention_out.weight, sl::Split{tensor_axis, 1, {queries}, config_.kv_heads});
    split_outputs(block.perceptron_in, {tensor_axis, stacked, {inner, inner}});
    model.place(block.perceptron_out.weight, sl::Split{tensor_axis, stacked + 1});
    if (!block.router) continue;
    model.place(block.perceptron_in.weight, sl::Split{expert_axis, 0});
    model.place(block.perceptron_out.weight, sl::Split{expert_axis, 0});
  }
  if (!config_.tied) model.place(output, sl::Split{tensor_axis, 0});
}

// Under grains the engine sums these gradients itself, in a fixed order.
void Tensors::mark_partial_gradients(bool sequence_parallel) {
  sl::PartialGradient const partial{tensor_axis};
  for (Block const& block : blocks) {
    // Each rank has other heads, even where all have the same tokens.
    for (sl::TensorId const norm : block.head_norms) model.place(norm, partial);
    if (!sequence_parallel) continue;
    model.place(block.attention_norm, partial);
    model.place(block.perceptron_norm, partial);
  }
  if (sequence_parallel) model.place(final_norm, partial);
}

void Tensors::assign(Stages const& stages) {
  model.place(token_embedding, sl::At{pipeline_axis, 0});
  for (int stage = 0; stage < stages.count(); ++stage) {
    sl::Range const layers = stages.layers_of(stage);
    for (Index layer = layers.begin; layer < layers.end; ++layer)
      model.place(std::string{block_prefix} + std::to_string(layer), sl::At{pipeline_axis, stage});
  }
  model.place(final_norm, sl::At{pipeline_axis, stages.last()});
  model.place(output, sl::At{pipeline_axis, stages.last()});
}

// A grain is what one rank would hold, if there were a rank for each grain.
Grain::Grain(Config config, int number, int count) {
  config.layers = 1;
  config.experts = 0;
  Tensors tensors{config, true};
  tensors.place(false);
  auto const local = [&](sl::TensorId tensor) {
    return tensors.model.local(tensor, sl::MeshShape{{{tensor_axis, count}}}, number);
  };
  sl::LocalTensor const fused = local(tensors.blocks.front().attention_in.weight);
  heads = {fused.range(0).begin / config.head_width, fused.range(0).end / config.head_width};
  kv_heads = static_cast<int>(fused.range(0, 1).size() / config.head_width);
  fused_width = static_cast<int>(fused.shape[0]);
  inner_width = static_cast<int>(local(tensors.blocks.front().perceptron_out.weight).shape[1]);
  vocabulary = local(tensors.output).range(0);
}

}  // namespace lm::llama
