#pragma once

#include <shardlib/parallel/cross_entropy.hpp>
#include <shardlib/parallel/lookup.hpp>
#include <shardlib/parallel/redistribution.hpp>

#include <algorithm>
#include <vector>

#include "llama/model/tensors.hpp"
#include "lm/engine/batch.hpp"
#include "lm/engine/memory.hpp"

namespace lm::llama {

/// How the residual stream, which has a row for each token, lies on the tensor axis.
inline sl::ActivationLayout residual_layout(PassShape const& shape) {
  return shape.sequence_parallel ? sl::layout::split(0) : sl::layout::replicated;
}

inline sl::Range own_rows_of(Index rows, PassShape const& shape) {
  return shape.sequence_parallel ? sl::even_share(rows, shape.tensor_place, shape.tensor_ranks)
                                 : sl::Range{0, rows};
}

inline sl::SplitVocabulary split_vocabulary(Config const& config, PassShape const& shape) {
  return {config.vocabulary, shape.samples * shape.positions};
}

/// The sizes of one rank's activations, for a micro-batch of `rows` tokens.
struct Extents : Share {
  Extents(Config const& config, PassShape const& shape)
      : Share{config, shape.tensor_place, shape.tensor_ranks},
        rows{shape.samples * shape.positions},
        own_rows{own_rows_of(rows, shape).size()},
        width{config.width},
        fused_width{static_cast<int>((heads.size() + 2 * kv_heads) * config.head_width)} {}

  Index rows;
  /// Of the residual stream.
  Index own_rows;
  int width;
  /// Of the queries, keys and values together.
  int fused_width;
};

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

/// What a block keeps for its backward pass.
template <class T>
struct BlockActivations {
  BlockActivations(Arena& arena, Config const& config, Extents const& sizes)
      : attention_norm{arena, sizes},
        attention{arena, sizes.rows, sizes.heads.size(), sizes.kv_heads, config.head_width},
        perceptron_norm{arena, sizes},
        inner{arena.take<T>(sizes.rows * 2 * sizes.inner_width)},
        gated{arena.take<T>(sizes.rows * sizes.inner_width)} {
    if (!config.has_head_norms) return;
    projected = arena.take<float>(sizes.rows * sizes.fused_width);
    head_inverse_root = arena.take<float>(sizes.rows * (sizes.heads.size() + sizes.kv_heads));
  }

  NormActivations<T> attention_norm;
  AttentionActivations<T> attention;
  NormActivations<T> perceptron_norm;
  T* inner;
  T* gated;
  /// What the norms of the heads keep, if there are any.
  float* projected = nullptr;
  float* head_inverse_root = nullptr;
};

/// All the engine's own memory for a forward and a backward pass.
template <class T>
struct Activations {
  Activations(Arena& arena, Config const& config, PassShape const& shape)
      : sizes{config, shape},
        scratch{arena, sizes.rows,
                std::max({sizes.width, sizes.fused_width, 2 * sizes.inner_width}),
                sizes.heads.size(), shape.positions},
        final_norm{arena, sizes},
        tokens{arena.take<Token>(2 * sizes.rows)},
        rotations{arena.take<float>(shape.positions * config.head_width)},
        logits{arena.take<float>(sizes.rows * sizes.vocabulary.size())},
        loss{arena.take<float>(1)},
        prediction{arena.take<float>(config.vocabulary)},
        logit_gradient{arena.take<T>(sizes.rows * sizes.vocabulary.size())},
        residual_gradient{arena.take<float>(sizes.rows * sizes.width)},
        head_gradient{arena.take<float>(sizes.rows * sizes.fused_width)} {
    for (int layer = 0; layer < config.layers; ++layer) blocks.emplace_back(arena, config, sizes);
  }

  /// For the largest micro-batch.
  Extents sizes;
  Scratch<T> scratch;
  std::vector<BlockActivations<T>> blocks;
  NormActivations<T> final_norm;
  /// The inputs, and then the targets.
  Token* tokens;
  float* rotations;
  /// For the rank's share of the vocabulary.
  float* logits;
  float* loss;
  /// One token's logits, for the whole vocabulary.
  float* prediction;
  T* logit_gradient;
  /// It has room for every row, and the rank's own lie at their place.
  float* residual_gradient;
  float* head_gradient;
};

template <class T>
Index arena_bytes(Config const& config, PassShape const& shape) {
  Arena counter;
  Activations<T> const unused{counter, config, shape};
  return counter.bytes();
}

/// Rows that do not divide by the ranks need scratch. This suits the most such rows that a
/// micro-batch of whole samples can have.
inline std::size_t redistribution_bytes(Config const& config, PassShape const& shape) {
  Index rows = shape.samples * shape.positions;
  if (rows % shape.tensor_ranks == 0) rows -= shape.positions;
  return sl::scratch_bytes({{rows, config.width}, sl::layout::partial, residual_layout(shape)},
                           shape.tensor_ranks, sl::DType::float32, sl::DType::float32);
}

/// What the engine takes from its group: the addends of a branch, and the library's scratch.
inline Index library_bytes(Config const& config, PassShape const& shape) {
  sl::SplitVocabulary const vocabulary = split_vocabulary(config, shape);
  return static_cast<Index>(vocabulary.max_tokens * config.width * sizeof(float) +
                            redistribution_bytes(config, shape) +
                            sl::lookup_bytes(vocabulary, shape.tensor_ranks) +
                            sl::cross_entropy_bytes(vocabulary, shape.tensor_ranks));
}

/// What a rank reports as its activations.
inline Index activation_bytes(Config const& config, sl::DType dtype, PassShape const& shape) {
  auto const own = dtype == sl::DType::float32 ? arena_bytes<float> : arena_bytes<sl::bf16>;
  return own(config, shape) + library_bytes(config, shape);
}

}  // namespace lm::llama
