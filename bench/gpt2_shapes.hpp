#pragma once

#include <shardlib/fsdp/fully_sharded.hpp>

#include <algorithm>
#include <string>

namespace bench {

template <class Place>
using ShardedGpt2On = sl::FullySharded<sl::MixedPrecision<sl::bf16, float>, Place>;
using ShardedGpt2 = ShardedGpt2On<sl::Cpu>;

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

inline constexpr float every_gradient = 1e-3F;

struct WriteGradient {
  sl::bf16* gradient;

  SHARDLIB_HOST_DEVICE void operator()(sl::Index i) const {
    gradient[i] = sl::bf16{every_gradient};
  }
};

template <class Place>
void forward_without_maths(ShardedGpt2On<Place>& fsdp, sl::StreamRef<Place> stream) {
  fsdp.forward(fsdp.root(), stream, [&](auto /*parameters*/) {
    for (std::size_t unit = 1; unit < fsdp.unit_count(); ++unit)
      fsdp.forward({unit}, stream, [](auto) {});
  });
}

template <class Place>
void backward_without_maths(ShardedGpt2On<Place>& fsdp, sl::StreamRef<Place> stream) {
  auto const write = [&](auto /*parameters*/, auto gradients) {
    for (auto const& entry : gradients.layout().entries()) {
      auto const gradient = gradients[entry.id];
      if constexpr (Place::memory == sl::Memory::device) {
        sl::for_each(stream, gradient.size(), WriteGradient{gradient.data()});
      } else {
        std::ranges::fill(gradient, sl::bf16{every_gradient});
      }
    }
  };
  fsdp.backward(fsdp.root(), stream, [&](auto parameters, auto gradients) {
    for (std::size_t unit = fsdp.unit_count() - 1; unit > 0; --unit)
      fsdp.backward({unit}, stream, write);
    write(parameters, gradients);
  });
}

template <class Place>
void pass_without_maths(ShardedGpt2On<Place>& fsdp, sl::StreamRef<Place> stream) {
  forward_without_maths(fsdp, stream);
  backward_without_maths(fsdp, stream);
}

}  // namespace bench
