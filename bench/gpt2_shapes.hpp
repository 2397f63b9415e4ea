#pragma once

#include <shardlib/fsdp/fully_sharded.hpp>

#include <algorithm>
#include <string>

namespace bench {

using ShardedGpt2 = sl::FullySharded<sl::MixedPrecision<sl::bf16, float>>;

/// The tensors of GPT-2 124M, with each block marked.
inline sl::Model<> gpt2_shapes(sl::Index c = 768, sl::Index vocabulary = 50257) {
  sl::Model model;
  auto const add = [&](std::string const& prefix, std::initializer_list<sl::Shape> shapes) {
    for (sl::Shape const& shape : shapes) {
      model.add(prefix + "." + std::to_string(model.tensors().size()), shape,
                sl::init::Normal{0, 0.02});
    }
  };
  add("top", {{vocabulary, c}, {1024, c}, {c}, {c}});
  for (int block = 0; block < 12; ++block) {
    std::string const prefix = std::to_string(block);
    add(prefix, {{c},
                 {c},
                 {c, 3 * c},
                 {3 * c},
                 {c, c},
                 {c},
                 {c},
                 {c},
                 {c, 4 * c},
                 {4 * c},
                 {4 * c, c},
                 {c}});
    model.mark(prefix, "Block");
  }
  return model;
}

// The passes with no model maths: forward reads nothing, and backward writes each gradient once.

inline void forward_without_maths(ShardedGpt2& fsdp, sl::Cpu::StreamRef stream) {
  fsdp.forward(fsdp.root(), stream, [&](auto /*parameters*/) {
    for (std::size_t unit = 1; unit < fsdp.unit_count(); ++unit)
      fsdp.forward({unit}, stream, [](auto) {});
  });
}

inline void backward_without_maths(ShardedGpt2& fsdp, sl::Cpu::StreamRef stream) {
  auto const write = [](auto /*parameters*/, auto gradients) {
    for (auto const& entry : gradients.layout().entries()) {
      std::ranges::fill(gradients[entry.id], sl::bf16{1e-3F});
    }
  };
  fsdp.backward(fsdp.root(), stream, [&](auto parameters, auto gradients) {
    for (std::size_t unit = fsdp.unit_count() - 1; unit > 0; --unit)
      fsdp.backward({unit}, stream, write);
    write(parameters, gradients);
  });
}

inline void pass_without_maths(ShardedGpt2& fsdp, sl::Cpu::StreamRef stream) {
  forward_without_maths(fsdp, stream);
  backward_without_maths(fsdp, stream);
}

}  // namespace bench
