#include <algorithm>
#include <numeric>
#include <tuple>

#include "common/vectorised.hpp"
#include "kg/model/encoded.hpp"
#include "kg/model/ranking.hpp"

namespace kg {
namespace {

constexpr Index queries_at_once = 256;
constexpr Index entities_at_once = 2048;

/// An edge with one end to be found.
struct Query {
  Side sought;
  Index relation;
  Index given;
  Index answer;

  [[nodiscard]] auto question() const { return std::tuple{sought, relation, given}; }
  friend auto operator<=>(Query const&, Query const&) = default;
};

void add_queries(Config const& config, Graph const& graph, std::span<Edge const> edges,
                 std::vector<Query>& queries) {
  for (Edge const& edge : edges) {
    queries.push_back({destination, edge.relation, edge.source, edge.destination});
    queries.push_back({config.has_inverses ? destination : source,
                       (config.has_inverses ? graph.inverse_of(edge) : edge).relation,
                       edge.destination, edge.source});
  }
}

/// Queries whose candidates go through the same operator. Their cut ignores the number of ranks,
/// and so do their scores' bits.
struct Block {
  sl::Range queries;
  Encoded given;
};

class Ranking {
 public:
  Ranking(ModelView const& model, Graph const& graph, std::span<Edge const> edges)
      : model_{model}, entities_{std::ssize(graph.entities)}, candidates_{model.config} {
    add_queries(model.config, graph, edges, queries_);
    std::ranges::sort(queries_);
    for (auto const* const set : {&graph.train, &graph.valid, &graph.test})
      add_queries(model.config, graph, *set, known_);
    std::ranges::sort(known_);
    known_.erase(std::unique(known_.begin(), known_.end()), known_.end());
  }

  std::vector<Standing> run(int rank, int ranks) {
    take_blocks(rank, ranks);
    std::vector<Standing> standings(queries_.size());
    // The answers' scores come from the same products as their rivals', so that ties are exact.
    for_each_line([&](Index query, sl::Range ids, float const* scores) {
      Index const answer = queries_[query].answer;
      if (answer >= ids.begin && answer < ids.end)
        standings[query] = {query, 1, scores[answer - ids.begin], 0, 0};
    });
    for_each_line([&](Index query, sl::Range ids, float const* scores) {
      count_rivals(standings[query], ids, scores);
    });
    std::erase_if(standings, [](Standing const& standing) { return standing.rank == 0; });
    return standings;
  }

 private:
  [[nodiscard]] bool share_candidates(Query const& a, Query const& b) const {
    return a.sought == b.sought &&
           (model_.config.operators[a.sought] == Operator::identity || a.relation == b.relation);
  }

  void take_blocks(int rank, int ranks) {
    std::vector<Index> ids;
    Index const count = std::ssize(queries_);
    Index number = 0;
    for (sl::Range run{0, 0}; run.end < count; run.begin = run.end) {
      while (run.end < count && run.size() < queries_at_once &&
             share_candidates(queries_[run.begin], queries_[run.end])) {
        ++run.end;
      }
      if (number++ % ranks != rank) continue;
      blocks_.push_back({run, Encoded{model_.config}});
      for (Index i = run.begin; i < run.end; ++i) ids.push_back(queries_[i].given);
    }
    float const* rows = model_.fetch(ids);
    for (Block& block : blocks_) {
      std::vector<Index> relations;
      for (Index i = block.queries.begin; i < block.queries.end; ++i)
        relations.push_back(queries_[i].relation);
      Side const side = other(queries_[block.queries.begin].sought);
      block.given.encode(side, model_.relations[side], rows, std::move(relations));
      rows += block.queries.size() * model_.config.width;
    }
  }

  /// Visits the scores of each of this rank's queries against each run of entities.
  template <class Visit>
  void for_each_line(Visit visit) {
    std::vector<float> scores(queries_at_once * entities_at_once);
    for (Index first = 0; first < entities_; first += entities_at_once) {
      std::vector<Index> ids(std::min(entities_at_once, entities_ - first));
      std::iota(ids.begin(), ids.end(), first);
      Index const count = std::ssize(ids);
      float const* const rows = model_.fetch(ids);
      Query const* encoded_for = nullptr;
      for (Block const& block : blocks_) {
        Query const& query = queries_[block.queries.begin];
        if (encoded_for == nullptr || !share_candidates(*encoded_for, query)) {
          candidates_.encode(query.sought, model_.relations[query.sought], rows,
                             std::vector<Index>(count, query.relation));
        }
        encoded_for = &query;
        block.given.score_all({0, block.queries.size()}, candidates_, scores.data(), count);
        for (Index i = 0; i < block.queries.size(); ++i)
          visit(block.queries.begin + i, {first, first + count}, scores.data() + i * count);
      }
    }
  }

  /// Counts all, and takes the known answers back. A NaN on either side counts against the model.
  void count_rivals(Standing& standing, sl::Range ids, float const* scores) const {
    auto const own = static_cast<float>(standing.score);
    auto const places = [own](float score) {
      return score < own ? 0.F : score == own ? 0.5F : 1.F;
    };
    auto const loop = [&](sl::Range all) {
      float ahead = 0;
      float sum = 0;
#pragma omp simd reduction(+ : ahead, sum)
      for (Index i = 0; i < all.end; ++i) {
        ahead += places(scores[i]);
        sum += scores[i];
      }
      standing.rank += ahead;
      standing.rival_scores += sum;
      standing.rivals += all.end;
    };
    examples::run_vectorised(loop, {0, ids.size()});
    for (Query const& known : std::ranges::equal_range(known_, queries_[standing.query].question(),
                                                       {}, &Query::question)) {
      if (known.answer < ids.begin || known.answer >= ids.end) continue;
      standing.rank -= places(scores[known.answer - ids.begin]);
      standing.rival_scores -= scores[known.answer - ids.begin];
      --standing.rivals;
    }
  }

  ModelView const& model_;
  Index entities_;
  std::vector<Query> queries_;
  std::vector<Query> known_;
  std::vector<Block> blocks_;
  Encoded candidates_;
};

}  // namespace

std::vector<Standing> rank_edges(ModelView const& model, Graph const& graph,
                                 std::span<Edge const> edges, int rank, int ranks) {
  return Ranking{model, graph, edges}.run(rank, ranks);
}

Metrics Metrics::of(std::vector<Standing> standings) {
  std::ranges::sort(standings, {}, &Standing::query);
  Metrics sums;
  Index rivals = 0;
  for (Standing const& standing : standings) {
    sums.mrr += 1 / standing.rank;
    for (std::size_t k = 0; k < cutoffs.size(); ++k)
      sums.hits[k] += standing.rank <= cutoffs[k] ? 1 : 0;
    sums.positive_score += standing.score;
    sums.negative_score += standing.rival_scores;
    rivals += standing.rivals;
  }
  auto const count = static_cast<double>(standings.size());
  sums.mrr /= count;
  for (double& hits : sums.hits) hits /= count;
  sums.positive_score /= count;
  sums.negative_score /= static_cast<double>(std::max<Index>(rivals, 1));
  return sums;
}

}  // namespace kg
