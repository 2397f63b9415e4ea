#pragma once

#include <shardlib/tensor/model.hpp>

#include <string>

namespace bench {

/// The tensors of Llama 3.1 405B, with each block marked.
inline sl::Model<> llama_405b() {
  constexpr sl::Index width = 16'384;
  sl::Model model;
  auto const add = [&](std::string const& name, sl::Shape const& shape) {
    model.add(name + ".weight", shape, sl::init::Empty{});
  };
  add("model.embed_tokens", {128'256, width});
  for (int layer = 0; layer < 126; ++layer) {
    std::string const block = "model.layers." + std::to_string(layer);
    model.mark(block, "Block");
    for (char const* name : {".self_attn.q_proj", ".self_attn.o_proj"})
      add(block + name, {width, width});
    for (char const* name : {".self_attn.k_proj", ".self_attn.v_proj"})
      add(block + name, {1024, width});
    for (char const* name : {".mlp.gate_proj", ".mlp.up_proj"}) add(block + name, {53'248, width});
    add(block + ".mlp.down_proj", {width, 53'248});
    for (char const* name : {".input_layernorm", ".post_attention_layernorm"})
      add(block + name, {width});
  }
  add("model.norm", {width});
  add("lm_head", {128'256, width});
  return model;
}

}  // namespace bench
