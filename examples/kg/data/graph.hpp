#pragma once

#include <shardlib/core/config.hpp>

#include <compare>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "kg/data/triples_file.hpp"

namespace kg {

using sl::Index;

struct Edge {
  Index source;
  Index relation;
  Index destination;

  friend auto operator<=>(Edge const&, Edge const&) = default;
};

/// Names are numbered as they first come, so those of the training set come before all others.
struct Graph {
  std::vector<std::string> entities;
  std::vector<std::string> relations;
  Index trained_entities = 0;
  Index trained_relations = 0;
  std::vector<Edge> train;
  std::vector<Edge> valid;
  std::vector<Edge> test;

  /// The edge turned round, under a relation of its own.
  [[nodiscard]] Edge inverse_of(Edge edge) const {
    return {edge.destination, edge.relation + std::ssize(relations), edge.source};
  }

  /// The graph's sizes, and a hash of its names and training edges.
  [[nodiscard]] std::string describe() const;
};

/// What a set of edges has that training never sees.
struct Unseen {
  Index entities = 0;
  Index relations = 0;
  Index edges = 0;
};

Unseen unseen_in(Graph const& graph, std::vector<Edge> const& edges);

/// Reads train.txt, valid.txt and test.txt.
/// @throws sl::FileError with the cause, also if the files look as if they needed other `columns`.
Graph read_graph(std::filesystem::path const& folder, std::optional<Columns> const& columns = {});

}  // namespace kg
