#pragma once

#include <shardlib/parallel/dispatch_options.hpp>
#include <shardlib/parallel/grains.hpp>
#include <shardlib/parallel/layout.hpp>
#include <shardlib/parallel/vocabulary.hpp>

#include <algorithm>
#include <cmath>
#include <vector>

#include "llama/model/tensors.hpp"
#include "lm/engine/memory.hpp"

namespace lm::llama {

/// What one rank works on, and the sizes of its activations for the largest micro-batch.
struct Extents {
  Extents(Config const& config, PassShape const& shape)
      : stages{config.layers, static_cast<int>(shape.slots.size())},
        residual_layout{shape.sequence_parallel ? sl::layout::split(0) : sl::layout::replicated},
        token_grains{shape.sequence_parallel
                         ? sl::HeldGrains{shape.grains, shape.tensor_place, shape.tensor_ranks}
                         : sl::HeldGrains{shape.grains, 0, 1}},
        rows{shape.samples * shape.positions},
        own_rows{token_grains.share(rows).size()},
        width{config.width},
        vocabulary{.size = config.vocabulary, .max_tokens = rows, .grains = shape.grains},
        perceptron_rows{rows} {
    sl::HeldGrains const held{shape.grains, shape.tensor_place, shape.tensor_ranks};
    for (int k = 0; k < held.size(); ++k)
      grains.emplace_back(config, held.first() + k, held.total());
    if (config.experts > 0) size_experts(config, shape);
    // Every rank of the line allocates as much as the first, which has the most grains.
    addend_pitch = round_up(std::max(rows, perceptron_rows) * width, Arena::alignment);
    addend_values = addend_pitch * sl::HeldGrains{shape.grains, 0, shape.tensor_ranks}.size();
  }

  Stages stages;
  /// The rank's grains of each layer, the largest first. Without grains it has one.
  std::vector<Grain> grains;
  /// How the residual stream, which has a row for each token, lies on the tensor axis.
  sl::ActivationLayout residual_layout;
  /// The grains of the sequence that make up the rank's own rows of that stream.
  sl::HeldGrains token_grains;
  Index rows;
  Index own_rows;
  int width;
  sl::SplitVocabulary vocabulary;
  /// The rows of a block's perceptron, or of all the rank's experts.
  Index perceptron_rows;
  /// From one grain's addend of a branch's output to the next's, and the room for all of them.
  Index addend_pitch = 0;
  Index addend_values = 0;
  /// These are 0 without experts.
  sl::DispatchOptions dispatch{};
  Index expert_rows = 0;

 private:
  void size_experts(Config const& config, PassShape const& shape) {
    Index const held = sl::even_share(config.experts, 0, shape.expert_ranks).size();
    Index const top_k = config.experts_per_token;
    // No token goes to an expert twice.
    Index capacity = shape.expert_ranks * rows * std::min(top_k, held);
    if (shape.expert_capacity > 0) {
      double const even = static_cast<double>(shape.expert_ranks * rows * top_k * held) /
                          static_cast<double>(config.experts);
      capacity = static_cast<Index>(
          std::min(std::ceil(shape.expert_capacity * even), static_cast<double>(capacity)));
    }
    // Each new shape costs a CPU new code, so an expert's rows come in steps. A sixteenth of a
    // micro-batch's even share wastes little, and is the same on any mesh.
    Index const step = round_up(std::max<Index>(rows * top_k / config.experts / 16, 1), 16);
    dispatch = {.experts = config.experts,
                .top_k = top_k,
                .width = width,
                .max_tokens = rows,
                .capacity = capacity,
                .alignment = step};
    expert_rows = perceptron_rows = sl::expert_buffer_rows(dispatch, shape.expert_ranks);
  }
};

}  // namespace lm::llama
