#pragma once

#include <shardlib/tensor/model.hpp>

#include <algorithm>
#include <string>

#include "llama/model/tensors.hpp"
#include "lm/engine/memory.hpp"
#include "lm/model/settings.hpp"
#include "lm/model/stages.hpp"
#include "plan/mesh.hpp"

// DeepSeek-V3's architecture, as transformers declares it. No engine here computes it.

namespace plan {

/// `inner_width` is an expert's, and `head_width` is a value's.
struct DeepSeek : lm::llama::Config {
  /// The first layers, which have one wide perceptron and no experts.
  int dense_layers = 0;
  int dense_width = 0;
  /// The experts that every token goes to.
  int shared_experts = 0;
  /// The narrow vectors that queries, and keys with values, are made from. The first may be 0.
  int query_latent = 0;
  int key_latent = 0;
  /// The two parts of a query's or a key's head.
  int rotated_width = 0;
  int unrotated_width = 0;
};

/// A setting that is left out has the published model's value, as it does in transformers.
inline DeepSeek read_deepseek(lm::Settings const& settings) {
  lm::SizeLimits const most = lm::planning_limits;
  constexpr int max_head = lm::Sizes::max_width;
  DeepSeek model;
  model.vocabulary = settings.size("vocab_size", 129280, most.vocabulary);
  model.positions = settings.size("max_position_embeddings", 163840, most.positions);
  model.layers = settings.size("num_hidden_layers", 61, most.layers);
  model.width = settings.size("hidden_size", 7168, lm::Sizes::max_width);
  model.heads = model.kv_heads = settings.size("num_attention_heads", 128, max_head);
  model.head_width = settings.size("v_head_dim", 128, max_head);
  model.rotated_width = settings.size("qk_rope_head_dim", 64, max_head);
  model.unrotated_width = settings.size("qk_nope_head_dim", 128, max_head);
  if (!settings.is_null("q_lora_rank"))
    model.query_latent = settings.size("q_lora_rank", 1536, most.width);
  model.key_latent = settings.size("kv_lora_rank", 512, most.width);
  model.dense_layers = settings.integer("first_k_dense_replace", 3, 0, most.layers);
  model.dense_width = settings.size("intermediate_size", 18432, most.inner_width);
  model.inner_width = settings.size("moe_intermediate_size", 2048, most.width);
  model.experts = settings.size("n_routed_experts", 256, lm::llama::Config::max_experts);
  model.experts_per_token = settings.size("num_experts_per_tok", 8, max_head);
  model.shared_experts = settings.integer("n_shared_experts", 1, 0, 1024);
  model.tied = settings.flag("tie_word_embeddings", false);
  if (model.experts_per_token > model.experts)
    settings.refuse("num_experts_per_tok", "at most n_routed_experts");
  if (model.dense_layers >= model.layers)
    settings.refuse("first_k_dense_replace", "less than num_hidden_layers");
  settings.require_one_of("moe_layer_freq", {1});
  settings.require_one_of("attention_bias", {false});
  return model;
}

/// Declares the tensors, and places them as train_llama places a Mixtral's.
class DeepSeekTensors {
 public:
  DeepSeekTensors(DeepSeek const& sizes, bool sequence_parallel, int stage_count)
      : sizes_{sizes}, sequence_parallel_{sequence_parallel} {
    lm::Stages const stages{sizes.layers, stage_count};
    auto const place_at = [&](std::string const& name, int stage) {
      if (stage_count > 1) model.place(name, sl::At{lm::pipeline_axis, stage});
    };
    sl::TensorId const embedding =
        split("model.embed_tokens.weight", {sizes.vocabulary, sizes.width}, 0);
    place_at("model.embed_tokens", 0);
    for (int stage = 0; stage < stage_count; ++stage) {
      sl::Range const layers = stages.layers_of(stage);
      for (Index layer = layers.begin; layer < layers.end; ++layer) place_at(block(layer), stage);
    }
    whole("model.norm.weight", {sizes.width}, sequence_parallel);
    place_at("model.norm", stages.last());
    if (sizes.tied) {
      model.tie("lm_head.weight", embedding);
    } else {
      split("lm_head.weight", {sizes.vocabulary, sizes.width}, 0);
    }
    place_at("lm_head", stages.last());
  }

  sl::Model<> model;

 private:
  sl::TensorId split(std::string const& name, sl::Shape const& shape, int dim, Index head = 1) {
    sl::TensorId const id = model.add(name, shape, sl::init::Empty{});
    model.place(id, sl::Split{lm::tensor_axis, dim, {sl::Segment{shape[dim], head}}});
    return id;
  }

  void whole(std::string const& name, sl::Shape const& shape, bool has_partial_gradient = true) {
    sl::TensorId const id = model.add(name, shape, sl::init::Empty{});
    if (has_partial_gradient) model.place(id, sl::PartialGradient{lm::tensor_axis});
  }

  /// Every tensor rank makes the latent vectors, and then its own heads from them.
  void attention(std::string const& name) {
    Index const heads = sizes_.heads;
    Index const query = sizes_.unrotated_width + sizes_.rotated_width;
    Index const key_and_value = sizes_.unrotated_width + sizes_.head_width;
    if (sizes_.query_latent == 0) {
      split(name + ".q_proj.weight", {heads * query, sizes_.width}, 0, query);
    } else {
      whole(name + ".q_a_proj.weight", {sizes_.query_latent, sizes_.width});
      whole(name + ".q_a_layernorm.weight", {sizes_.query_latent});
      split(name + ".q_b_proj.weight", {heads * query, sizes_.query_latent}, 0, query);
    }
    whole(name + ".kv_a_proj_with_mqa.weight",
          {sizes_.key_latent + sizes_.rotated_width, sizes_.width});
    whole(name + ".kv_a_layernorm.weight", {sizes_.key_latent});
    split(name + ".kv_b_proj.weight", {heads * key_and_value, sizes_.key_latent}, 0, key_and_value);
    split(name + ".o_proj.weight", {sizes_.width, heads * sizes_.head_width}, 1, sizes_.head_width);
  }

  void perceptron(std::string const& name, Index inner) {
    split(name + ".gate_proj.weight", {inner, sizes_.width}, 0);
    split(name + ".up_proj.weight", {inner, sizes_.width}, 0);
    split(name + ".down_proj.weight", {sizes_.width, inner}, 1);
  }

  void experts(std::string const& name) {
    Index const inner = sizes_.inner_width;
    whole(name + ".gate.weight", {sizes_.experts, sizes_.width});
    sl::TensorId const fused =
        model.add(name + ".experts.gate_up_proj", {sizes_.experts, 2 * inner, sizes_.width},
                  sl::init::Empty{});
    model.place(fused, sl::Split{lm::tensor_axis, 1, {inner, inner}});
    split(name + ".experts.down_proj", {sizes_.experts, sizes_.width, inner}, 2);
    model.place(name + ".experts", sl::Split{lm::expert_axis, 0});
    if (sizes_.shared_experts > 0)
      perceptron(name + ".shared_experts", sizes_.shared_experts * inner);
  }

  /// Returns the block's name.
  std::string block(Index layer) {
    std::string name = sl::detail::concat(lm::llama::Tensors::block_prefix, layer);
    model.mark(name, lm::block_kind);
    whole(name + ".input_layernorm.weight", {sizes_.width}, sequence_parallel_);
    attention(name + ".self_attn");
    whole(name + ".post_attention_layernorm.weight", {sizes_.width}, sequence_parallel_);
    if (layer < sizes_.dense_layers) {
      perceptron(name + ".mlp", sizes_.dense_width);
    } else {
      experts(name + ".mlp");
    }
    return name;
  }

  DeepSeek sizes_;
  bool sequence_parallel_;
};

/// What an engine like train_llama's would keep for its backward passes, by default with room only
/// for even routing. It recomputes nothing but attention's scores, and its norms' inputs and its
/// logits are fp32.
inline double kept_bytes(DeepSeek const& model, sl::DType dtype, lm::PassShape const& pass) {
  double const element = real(size_of(dtype));
  auto const own = [&](Index count) {
    return real(sl::detail::ceil_div(count, Index{pass.tensor_ranks}));
  };
  double const norm =
      model.width * (element + 4.0 / (pass.sequence_parallel ? pass.tensor_ranks : 1));
  double const latents =
      (model.query_latent + model.key_latent + model.rotated_width) * (element + 4);
  // A head has a query, a key, a value and an output.
  double const heads = own(model.heads) * 2 *
                       (model.unrotated_width + model.rotated_width + model.head_width) * element;
  auto const perceptron = [&](Index inner) { return 3 * own(inner) * element; };
  // A row that has come to an expert, and the result that has come back for it.
  double const row = model.width * element;
  double const arrived =
      std::max(pass.expert_capacity, 1.0) * (row + perceptron(model.inner_width));
  double const experts = model.experts_per_token * (arrived + row) +
                         perceptron(Index{model.shared_experts} * model.inner_width);

  lm::Stages const stages{model.layers, static_cast<int>(pass.slots.size())};
  double of_a_token = 0;
  for (int stage = 0; stage < stages.count(); ++stage) {
    sl::Range const layers = stages.layers_of(stage);
    double bytes = stage == stages.last() ? norm + own(model.vocabulary) * (4 + element) : 0;
    for (Index layer = layers.begin; layer < layers.end; ++layer) {
      bytes += 2 * norm + latents + heads +
               (layer < model.dense_layers ? perceptron(model.dense_width) : experts);
    }
    of_a_token += bytes * pass.slots[stage];
  }
  return of_a_token * real(pass.samples * pass.positions);
}

}  // namespace plan
