#pragma once

#include <functional>
#include <span>
#include <vector>

#include "kg/model/config.hpp"

namespace kg {

/// Where the true end of an edge stands among all entities that make no other known edge.
struct Standing {
  /// Orders the standings of all ranks.
  Index query;
  /// The place counts from 1. Entities that tie share the mean of their ranks.
  double rank;
  double score;
  /// The sum over its rivals, and their number.
  double rival_scores;
  Index rivals;
};

/// A model whose entities are somewhere else.
struct ModelView {
  Config config;
  BySide<float const*> relations;
  /// The rows of some entities, until the next call. Every rank calls it equally often.
  std::function<float const*(std::span<Index const>)> fetch;
};

/// Ranks both ends of the edges, and returns this rank's share. Entities stream past, so no rank
/// holds them all.
std::vector<Standing> rank_edges(ModelView const& model, Graph const& graph,
                                 std::span<Edge const> edges, int rank, int ranks);

struct Metrics {
  static constexpr std::array cutoffs{1, 3, 10};

  double mrr = 0;
  std::array<double, cutoffs.size()> hits{};
  double positive_score = 0;
  double negative_score = 0;

  static Metrics of(std::vector<Standing> standings);
};

}  // namespace kg
