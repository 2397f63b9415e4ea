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

constexpr std::array file_names{"train.txt", "valid.txt", "test.txt"};

std::string name_of(std::filesystem::path const& folder, std::size_t file) {
  return sl::printable((folder / file_names.at(file)).native());
}

/// A header in words of its own shows by starting every file, with a relation that no other line
/// has.
void drop_shared_header(std::array<Triples, 3>& files, std::filesystem::path const& folder) {
  if (files[0].all.size() < 2 || files[0].all == files[2].all) return;
  Triple const first = files[0].all.front();
  auto const starts_with_it = [&](Triples const& file) {
    auto const relation = [](Triple const& triple) { return triple[1]; };
    return file.all.empty() ||
           (file.all.front() == first && std::ranges::count(file.all, first[1], relation) == 1);
  };
  if (!std::ranges::all_of(files, starts_with_it)) return;
  for (std::size_t i = 0; i < first.size(); ++i) {
    if (column_named(first[i]).value_or(i) == i) continue;
    throw sl::FileError("line 1 of '", name_of(folder, 0), "' is a header with '",
                        sl::printable(first[i]),
                        "' out of its usual place. Call the columns head, relation and tail.");
  }
  for (Triples& file : files) std::erase(file.all, first);
}

void require_one_order(std::array<Triples, 3> const& files, std::filesystem::path const& folder) {
  if (std::ranges::none_of(files, &Triples::is_reordered)) return;
  for (std::size_t i = 0; i < files.size(); ++i) {
    if (files[i].has_header || files[i].all.empty()) continue;
    throw sl::FileError("line 1 of '", name_of(folder, i),
                        "' is ambiguous: it is no header, but another file's header reorders the "
                        "columns. Give every file one.");
  }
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

Graph read_graph(std::filesystem::path const& folder) try {
  std::array<Triples, 3> files;
  for (std::size_t i = 0; i < files.size(); ++i) files[i] = read_triples(folder / file_names[i]);
  require_one_order(files, folder);
  drop_shared_header(files, folder);
  if (files[0].all.empty() || files[2].all.empty()) {
    throw sl::FileError("'", name_of(folder, files[0].all.empty() ? 0 : 2),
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
  graph.train = numbered(files[0].all);
  graph.trained_entities = std::ssize(graph.entities);
  graph.trained_relations = std::ssize(graph.relations);
  graph.valid = numbered(files[1].all);
  graph.test = numbered(files[2].all);
  return graph;
} catch (std::bad_alloc const&) {
  throw sl::FileError("the graph in '", sl::printable(folder.native()),
                      "' does not fit in memory. Free some, or use fewer triples.");
}

}  // namespace kg
