#pragma once

#include <shardlib/core/dtype.hpp>
#include <shardlib/embedding/sharded_tables.hpp>

#include <algorithm>
#include <iomanip>
#include <iostream>
#include <sstream>
#include <string>

#include "kg/model/ranking.hpp"

namespace kg {

inline void print_graph(Graph const& graph) {
  std::cout << "graph: " << graph.entities.size() << " entities, " << graph.relations.size()
            << " relations; " << graph.train.size() << " edges to train on, " << graph.valid.size()
            << " to validate and " << graph.test.size() << " to test\n";
  auto const is_like_the_first = [](Edge const& edge) {
    return edge.relation == 0 || std::min(edge.source, edge.destination) <= 1;
  };
  if (graph.train.size() > 1 && std::ranges::count_if(graph.train, is_like_the_first) == 1) {
    std::cout << "note: no other line of train.txt has any name of its first. If that is a header, "
                 "remove it.\n";
  }
  Unseen const unseen = unseen_in(graph, graph.test);
  if (unseen.edges == 0) return;
  std::cout << "note: training never sees " << unseen.entities << " of the test set's entities and "
            << unseen.relations << " of its relations. Their " << unseen.edges
            << " edges are ranked like the others.\n";
}

inline void print_cache(sl::CacheReport const& cache) {
  std::ostringstream line;
  line << std::fixed << std::setprecision(3) << "cache: " << cache.rows << " rows in all, hit rate "
       << cache.hit_rate() << " (" << cache.misses << " rows fetched for " << cache.ids
       << " ids)\n";
  std::cout << line.str();
}

inline void print_metrics(char const* set, Metrics const& metrics) {
  std::ostringstream line;
  line << std::fixed << std::setprecision(4) << set << ": MRR " << metrics.mrr;
  for (std::size_t k = 0; k < Metrics::cutoffs.size(); ++k)
    line << "  hits@" << Metrics::cutoffs[k] << ' ' << metrics.hits[k];
  std::cout << line.str() << "  mean scores " << std::setprecision(4) << metrics.positive_score
            << " (positive), " << metrics.negative_score << " (negative)\n";
}

inline void print_json(Graph const& graph, Metrics const& test, double valid_mrr, Index steps) {
  std::ostringstream line;
  line << std::setprecision(15);
  auto const add = [&](std::string const& key, double value) {
    line << (key == "mrr" ? "{\"" : ", \"") << key << "\": ";
    sl::is_finite(value) ? line << value : line << "null";
  };
  add("mrr", test.mrr);
  for (std::size_t k = 0; k < Metrics::cutoffs.size(); ++k)
    add("hits_at_" + std::to_string(Metrics::cutoffs[k]), test.hits[k]);
  add("mean_positive_score", test.positive_score);
  add("mean_negative_score", test.negative_score);
  add("valid_mrr", valid_mrr);
  add("unseen_test_entities", static_cast<double>(unseen_in(graph, graph.test).entities));
  add("steps", static_cast<double>(steps));
  std::cout << line.str() << "}\n";
}

}  // namespace kg
