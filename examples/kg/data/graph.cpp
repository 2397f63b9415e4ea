#include <shardlib/core/error.hpp>
#include <shardlib/core/random.hpp>

#include <algorithm>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "kg/data/graph.hpp"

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

/// A header in unusual words would pass for a triple. It shows by names that no other line has. In
/// a small graph that is no rarity, so there it must also start every file.
void require_no_unknown_header(std::array<Triples, 3> const& files,
                               std::filesystem::path const& folder) {
  constexpr std::size_t fewest_of_large_graph = 100;
  if (files[0].has_header) return;
  Triple const& first = files[0].all.front();
  auto const shares_a_name = [&](Triple const& triple) {
    return triple != first &&
           (triple[1] == first[1] || triple[0] == first[0] || triple[0] == first[2] ||
            triple[2] == first[0] || triple[2] == first[2]);
  };
  bool starts_all = files[2].all.size() > 1 && files[0].all != files[2].all;
  for (Triples const& file : files) {
    if (std::ranges::any_of(file.all, shares_a_name)) return;
    starts_all = starts_all && (file.all.empty() || file.all.front() == first);
  }
  if (!starts_all && files[0].all.size() < fewest_of_large_graph) return;
  throw sl::FileError(
      "line ", files[0].first_line, " of '", name_of(folder, 0),
      "' looks like a header, since no other triple has its names. Say which column is which, as "
      "in --columns head=NAME,relation=NAME,tail=NAME, with each NAME one of ",
      sl::printable(first[0] + ", " + first[1] + " and " + first[2]),
      ". If it is a triple, move it down.");
}

/// Refuses triples whose middle column holds entities, while the first or the last holds relations.
/// It needs many names as evidence, so a small graph always passes.
void require_relations_in_middle(std::vector<Triple> const& triples,
                                 std::filesystem::path const& folder) {
  using Names = std::unordered_set<std::string_view>;
  auto const names_in = [&](std::size_t column) {
    Names names;
    for (Triple const& triple : triples) names.insert(triple[column]);
    return names;
  };
  constexpr std::size_t many = 10;
  Names const middle = names_in(1);
  auto const has_end_in_middle = [&](Triple const& triple) {
    return middle.contains(triple[0]) || middle.contains(triple[2]);
  };
  // Most graphs pass here, before the cost of collecting their entities.
  if (middle.size() < many * many && std::ranges::none_of(triples, has_end_in_middle)) return;
  std::array const ends{names_in(0), names_in(2)};
  for (std::size_t const side : {1U, 0U}) {
    Names const& suspect = ends[side];
    Names const& entities = ends[1 - side];
    auto const is_entity = [&](std::string_view name) { return entities.contains(name); };
    // Numbered entities and numbered relations share their names by chance.
    auto const is_named_entity = [&](std::string_view name) {
      return name.find_first_not_of("0123456789") != std::string_view::npos && is_entity(name);
    };
    auto const fills_middle = [&](auto const& is_counted) {
      auto const count = static_cast<std::size_t>(std::ranges::count_if(middle, is_counted));
      return count >= many && 2 * count > middle.size();
    };
    bool const is_misplaced =
        fills_middle(is_named_entity) && std::ranges::none_of(suspect, is_named_entity);
    // A few heads with many relations are common, so for them the counts alone are not enough.
    bool const is_lopsided = middle.size() >= many * many &&
                             std::min(middle.size(), entities.size()) >= many * suspect.size() &&
                             (side == 1 || fills_middle(is_entity));
    if (!is_misplaced && !is_lopsided) continue;
    throw sl::FileError("the columns of '", name_of(folder, 0),
                        "' seem to be in another order than head, relation, tail: the second has ",
                        middle.size(), " different names, and looks like entities, while the ",
                        side == 1 ? "third" : "first", " has ", suspect.size(),
                        ", and looks like relations. Give --columns ",
                        side == 1 ? "head,tail,relation" : "relation,head,tail",
                        ", or if the usual order is right, --columns head,relation,tail.");
  }
}

void require_one_order(std::array<Triples, 3> const& files, std::filesystem::path const& folder) {
  if (std::ranges::none_of(files, &Triples::is_reordered)) return;
  for (std::size_t i = 0; i < files.size(); ++i) {
    if (files[i].has_header || files[i].all.empty()) continue;
    throw sl::FileError("line ", files[i].first_line, " of '", name_of(folder, i),
                        "' is ambiguous: it is no header, but another file's header reorders the "
                        "columns. Give every file one, or give --columns.");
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

Graph read_graph(std::filesystem::path const& folder, std::optional<Columns> const& columns) try {
  std::array<Triples, 3> files;
  for (std::size_t i = 0; i < files.size(); ++i)
    files[i] = read_triples(folder / file_names[i], columns);
  if (files[0].all.empty() || files[2].all.empty()) {
    throw sl::FileError("'", name_of(folder, files[0].all.empty() ? 0 : 2),
                        "' has no triples. Put a head, a relation and a tail on each line.");
  }
  require_no_unknown_header(files, folder);
  if (!columns) require_one_order(files, folder);
  if (!columns && !files[0].has_header) require_relations_in_middle(files[0].all, folder);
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
