#pragma once

#include <shardlib/parallel/cross_entropy.hpp>
#include <shardlib/parallel/lookup.hpp>
#include <shardlib/parallel/redistribution.hpp>

#include <algorithm>
#include <array>
#include <optional>
#include <vector>

#include "llama/model/extents.hpp"
#include "lm/engine/batch.hpp"

// Each grain has arrays of its own, so that their shapes and alignment are the same on any mesh.

namespace lm::llama {

/// What a norm keeps. Its input is the rank's own rows of a point of the residual stream, which is
/// fp32. Its output has every row.
template <class T>
struct NormActivations {
  NormActivations(Arena& arena, Extents const& sizes)
      : input{arena.take<float>(sizes.own_rows * sizes.width)},
        inverse_root{arena.take<float>(sizes.own_rows)},
        output{arena.take<T>(sizes.rows * sizes.width)} {}

  float* input;
  float* inverse_root;
  T* output;
};

/// What one grain of a block's attention keeps.
template <class T>
struct HeadActivations : AttentionActivations<T> {
  HeadActivations(Arena& arena, Config const& config, Index rows, Grain const& grain)
      : AttentionActivations<T>{arena, rows, grain.heads.size(), grain.kv_heads,
                                config.head_width} {
    if (!config.has_head_norms) return;
    projected = arena.take<float>(rows * grain.fused_width);
    inverse_root = arena.take<float>(rows * (grain.heads.size() + grain.kv_heads));
  }

  /// What the norms of the heads keep, if there are any.
  float* projected = nullptr;
  float* inverse_root = nullptr;
};

/// What one grain of a perceptron keeps.
template <class T>
struct InnerActivations {
  [[nodiscard]] InnerActivations from(Index row) const {
    return {inner + row * 2 * width, gated + row * width, width};
  }

  T* inner;
  T* gated;
  int width;
};

/// What a block's experts keep, beside their perceptrons' activations.
template <class T>
struct ExpertActivations {
  ExpertActivations(Arena& arena, Extents const& sizes)
      : ids{arena.take<Token>(sizes.rows * sizes.dispatch.top_k)},
        weights{arena.take<float>(sizes.rows * sizes.dispatch.top_k)},
        inputs{arena.take<T>(sizes.expert_rows * sizes.width)},
        results{arena.take<T>(sizes.rows * sizes.dispatch.top_k * sizes.width)} {}

  /// Of each token's experts.
  Token* ids;
  float* weights;
  /// The rows that have come to this rank's experts.
  T* inputs;
  /// What has come back for this rank's tokens.
  T* results;
};

/// What a block keeps for its backward pass.
template <class T>
struct BlockActivations {
  BlockActivations(Arena& arena, Config const& config, Extents const& sizes)
      : attention_norm{arena, sizes}, perceptron_norm{arena, sizes}, experts{arena, sizes} {
    for (Grain const& grain : sizes.grains) {
      Index const values = sizes.perceptron_rows * grain.inner_width;
      attention.emplace_back(arena, config, sizes.rows, grain);
      perceptron.push_back({arena.take<T>(2 * values), arena.take<T>(values), grain.inner_width});
    }
  }

  NormActivations<T> attention_norm;
  std::vector<HeadActivations<T>> attention;
  NormActivations<T> perceptron_norm;
  std::vector<InnerActivations<T>> perceptron;
  ExpertActivations<T> experts;
};

/// What a stage keeps of one micro-batch. Only the last stage has what follows the blocks.
template <class T>
struct SlotActivations {
  SlotActivations(Arena& arena, Config const& config, Extents const& sizes, int stage)
      : tokens{arena.take<Token>(2 * sizes.rows)} {
    for (Index layer = 0; layer < sizes.stages.layers_of(stage).size(); ++layer)
      blocks.emplace_back(arena, config, sizes);
    if (stage != sizes.stages.last()) return;
    final_norm.emplace(arena, sizes);
    for (Grain const& grain : sizes.grains)
      logits.push_back(arena.take<float>(sizes.rows * grain.vocabulary.size()));
    loss = arena.take<float>(1);
  }

  /// The inputs, and then the targets.
  Token* tokens;
  std::vector<BlockActivations<T>> blocks;
  std::optional<NormActivations<T>> final_norm;
  std::vector<float*> logits;
  float* loss = nullptr;
};

/// The most columns of a grain's linear layers. An expert's may have more rows than the tokens.
inline Index widest_layer(Extents const& sizes) {
  Grain const& largest = sizes.grains.front();
  Index const inner =
      round_up(sizes.perceptron_rows, sizes.rows) / sizes.rows * 2 * largest.inner_width;
  return std::max({Index{largest.fused_width}, inner, sizes.dispatch.experts});
}

/// All the engine's own memory, for all the passes that a rank has under way.
template <class T>
struct Activations {
  Activations(Arena& arena, Config const& config, PassShape const& shape)
      : sizes{config, shape},
        scratch{arena, sizes.rows, widest_layer(sizes), sizes.grains.front().heads.size(),
                shape.positions},
        rotations{arena.take<float>(shape.positions * config.head_width)},
        residual{arena.take<float>(sizes.rows * sizes.width)},
        branch_gradient{arena.take<T>(sizes.rows * sizes.width)},
        head_gradient{arena.take<float>(sizes.rows * sizes.grains.front().fused_width)},
        choice_gradient{arena.take<float>(sizes.rows * sizes.dispatch.top_k)},
        slots(shape.slots.size()) {
    for (std::vector<float*>& addends : norm_addends) {
      for (int grain = 0; grain < std::max(shape.grains, 1); ++grain)
        addends.push_back(arena.take<float>(std::max(config.width, config.head_width)));
    }
    for (int stage = 0; stage < sizes.stages.count(); ++stage) {
      for (int slot = 0; slot < shape.slots[stage]; ++slot)
        slots[stage].emplace_back(arena, config, sizes, stage);
    }
    if (shape.slots.back() == 0) return;
    prediction = arena.take<float>(config.vocabulary);
    for (Grain const& grain : sizes.grains)
      logit_gradients.push_back(arena.take<T>(sizes.rows * grain.vocabulary.size()));
  }

  Extents sizes;
  Scratch<T> scratch;
  float* rotations;
  /// The residual stream's gradient, or its value on the way to the next stage. It has room for
  /// every row, and the rank's own lie at their place.
  float* residual;
  /// Of a branch's output, with every row.
  T* branch_gradient;
  float* head_gradient;
  /// Of the weights that the router has given.
  float* choice_gradient;
  /// Each grain's addend of a norm weight's gradient, for two norms at once.
  std::array<std::vector<float*>, 2> norm_addends;
  /// By stage.
  std::vector<std::vector<SlotActivations<T>>> slots;
  /// One token's logits, for the whole vocabulary.
  float* prediction = nullptr;
  std::vector<T*> logit_gradients;
};

template <class T>
Index arena_bytes(Config const& config, PassShape const& shape) {
  Arena counter;
  Activations<T> const unused{counter, config, shape};
  return counter.bytes();
}

/// The most scratch that a move along the tensor axis needs.
inline std::size_t redistribution_bytes(Config const& config, Extents const& sizes,
                                        PassShape const& shape) {
  using sl::layout::partial, sl::layout::replicated;
  auto const bytes = [&](sl::Redistribution const& move) {
    return sl::scratch_bytes(move, shape.tensor_ranks, sl::DType::float32, sl::DType::float32,
                             shape.grains);
  };
  // Rows that do not divide by the ranks need more, so a sample less may be the worst.
  return std::max(
      {bytes({{sizes.rows, sizes.width}, partial, sizes.residual_layout}),
       bytes({{sizes.rows - shape.positions, sizes.width}, partial, sizes.residual_layout}),
       bytes({{sizes.expert_rows, sizes.width}, partial, replicated}),
       bytes({{std::max(config.width, config.head_width)}, partial, replicated}),
       bytes({{config.vocabulary}, sl::layout::split(0), replicated})});
}

inline sl::DispatchOptions dispatch_options(Extents const& sizes, sl::DType dtype) {
  sl::DispatchOptions options = sizes.dispatch;
  options.dtype = dtype;
  return options;
}

/// What the engine takes from its groups: the arrays that travel, and the library's scratch.
inline Index library_bytes(Config const& config, sl::DType dtype, PassShape const& shape) {
  Extents const sizes{config, shape};
  std::size_t bytes =
      sizes.addend_values * sizeof(float) + redistribution_bytes(config, sizes, shape) +
      shape.slots.back() * sl::cross_entropy_bytes(sizes.vocabulary, shape.tensor_ranks);
  if (shape.slots.front() > 0) bytes += sl::lookup_bytes(sizes.vocabulary, shape.tensor_ranks);
  if (config.experts == 0) return static_cast<Index>(bytes);
  sl::DispatchOptions const options = dispatch_options(sizes, dtype);
  bytes += sizes.expert_rows * sizes.width * size_of(dtype) +
           sl::dispatcher_bytes(options, shape.expert_ranks);
  for (int stage = 0; stage < sizes.stages.count(); ++stage)
    bytes += shape.slots[stage] * sizes.stages.layers_of(stage).size() * sl::routing_bytes(options);
  return static_cast<Index>(bytes);
}

/// What a rank reports as its activations.
inline Index activation_bytes(Config const& config, sl::DType dtype, PassShape const& shape) {
  auto const own = dtype == sl::DType::float32 ? arena_bytes<float> : arena_bytes<sl::bf16>;
  return own(config, shape) + library_bytes(config, dtype, shape);
}

}  // namespace lm::llama
