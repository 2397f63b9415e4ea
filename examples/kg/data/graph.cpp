#include <shardlib/core/error.hpp>
#include <shardlib/core/random.hpp>

#include <algorithm>
#include <set>
#include <unordered_map>

#include "kg/data/graph.hpp"
#include "kg/data/triples_file.hpp"

namespace kg {
namespace {

class Numbering {
 public:
  explicit Numbering(std::vector<std::string>& names) : names_{names} {}

  Index operator()(std::string const& name) {
    auto const [found, is_new] = ids_.try_emplace(name, std::ssize(names_));
    if (is_new) names_.push_back(name);
    return found->second;
  }

 private:
  std::vector<std::string>& names_;
  std::unordered_map<std::string, Index> ids_;
};

/// A header in words of its own shows by starting every file, with a relation that no other line
/// has.
void drop_shared_header(std::array<std::vector<Triple>, 3>& files) {
  if (files[0].size() < 2) return;
  Triple const first = files[0].front();
  auto const starts_with_it = [&](std::vector<Triple> const& file) {
    return !file.empty() && file.front() == first &&
           std::ranges::count(file, first[1], [](Triple const& t) { return t[1]; }) == 1;
  };
  if (files[0] == files[2] || !std::ranges::all_of(files, starts_with_it)) return;
  for (auto& file : files) file.erase(file.begin());
}

}  // namespace

std::string Graph::describe() const {
  std::uint64_t hash = 0;
  for (auto const* const names : {&entities, &relations}) {
    for (std::string const& name : *names) hash = sl::RandomKey{hash, name}.bits(0);
  }
  for (Edge const& edge : train)
    hash = sl::RandomKey{hash, ""}.fork(edge.source).fork(edge.relation).bits(edge.destination);
  return std::to_string(entities.size()) + " entities, " + std::to_string(relations.size()) +
         " relations and " + std::to_string(train.size()) + " edges with the hash " +
         std::to_string(hash);
}

Unseen unseen_in(Graph const& graph, std::vector<Edge> const& edges) {
  std::set<Index> entities;
  std::set<Index> relations;
  Index touched = 0;
  for (Edge const& edge : edges) {
    for (Index const entity : {edge.source, edge.destination}) {
      if (entity >= graph.trained_entities) entities.insert(entity);
    }
    if (edge.relation >= graph.trained_relations) relations.insert(edge.relation);
    touched +=
        static_cast<Index>(edge.relation >= graph.trained_relations ||
                           std::max(edge.source, edge.destination) >= graph.trained_entities);
  }
  return {std::ssize(entities), std::ssize(relations), touched};
}

Graph read_graph(std::filesystem::path const& folder) {
  std::array files{read_triples(folder / "train.txt"), read_triples(folder / "valid.txt"),
                   read_triples(folder / "test.txt")};
  drop_shared_header(files);
  if (files[0].empty() || files[2].empty()) {
    throw sl::FileError("'", (folder / (files[0].empty() ? "train.txt" : "test.txt")).string(),
                        "' has no triples. Put a head, a relation and a tail on each line.");
  }
  Graph graph;
  Numbering entity{graph.entities};
  Numbering relation{graph.relations};
  auto const numbered = [&](std::vector<Triple> const& triples) {
    std::vector<Edge> edges;
    edges.reserve(triples.size());
    for (Triple const& t : triples) edges.push_back({entity(t[0]), relation(t[1]), entity(t[2])});
    return edges;
  };
  graph.train = numbered(files[0]);
  graph.trained_entities = std::ssize(graph.entities);
  graph.trained_relations = std::ssize(graph.relations);
  graph.valid = numbered(files[1]);
  graph.test = numbered(files[2]);
  return graph;
}

}  // namespace kg
