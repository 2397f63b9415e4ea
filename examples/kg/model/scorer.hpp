#pragma once

#include <shardlib/core/random.hpp>

#include <span>
#include <vector>

#include "kg/model/encoded.hpp"

namespace kg {

enum class Corruption : std::uint8_t { destination, source, both };

struct Objective {
  Loss loss = Loss::infonce;
  /// The end of an edge that its negatives replace. With both, a fair coin picks for each edge.
  Corruption corruption = Corruption::destination;
  /// An edge gets at most so many negatives from the micro-batch's other edges of its relation.
  Index in_batch_negatives = 0;
  /// So many negatives are drawn uniformly from all entities. All edges of a step share them.
  Index random_negatives = 1024;
  float temperature = 1;
  float n3 = 0.05F;
};

/// Values that a loss depends on, or their gradients.
template <class T>
struct Parameters {
  /// A row for each id that `Scorer::draw` gave.
  T* entities;
  BySide<T*> relations;
};

/// The loss of a micro-batch of edges against their negatives.
class Scorer {
 public:
  Scorer(Config const& config, Objective const& objective, Index entities);

  /// Draws the negatives, and returns the entities whose rows `loss` needs.
  std::span<Index const> draw(std::span<Edge const> edges, sl::RandomKey step, Index micro_batch);

  /// The mean loss over the edges of the last `draw`. Its gradient is added to `gradients`.
  float loss(Parameters<float const> values, Parameters<float> gradients);

 private:
  struct Example {
    Side corrupted;
    Edge edge;
    Index arrival;
    /// Where the example's in-batch negatives lie in `rivals_`.
    sl::Range rivals{};
  };

  [[nodiscard]] Index size() const { return std::ssize(examples_); }
  [[nodiscard]] Index pitch() const;
  [[nodiscard]] bool share_negatives(Example const& a, Example const& b) const;
  void draw_rivals(sl::RandomKey key);
  float loss_of_group(sl::Range group, Parameters<float const> values, Parameters<float> gradients);
  float loss_of_example(Index example, float* line);
  float penalty(Parameters<float const> values, Parameters<float> gradients) const;

  Config config_;
  Objective objective_;
  Index entities_;
  std::vector<Example> examples_;
  std::vector<Index> rivals_;
  /// The ids of the sources, the destinations and the random negatives, in that order.
  std::vector<Index> ids_;
  BySide<Encoded> ends_;
  Encoded negatives_;
  std::vector<float> scores_;
};

}  // namespace kg
