#include <algorithm>
#include <map>
#include <tuple>

#include "common/vectorised.hpp"
#include "kg/model/losses.hpp"
#include "kg/model/operators.hpp"
#include "kg/model/scorer.hpp"

namespace kg {
namespace {

/// It draws from all 64 bits, so that every id of a large graph can come.
Index draw_below(sl::RandomKey key, Index i, Index bound) {
  return static_cast<Index>(key.bits(i) % static_cast<std::uint64_t>(bound));
}

}  // namespace

Scorer::Scorer(Config const& config, Objective const& objective, Index entities)
    : config_{config},
      objective_{objective},
      entities_{entities},
      ends_{Encoded{config}, Encoded{config}},
      negatives_{config} {}

std::span<Index const> Scorer::draw(std::span<Edge const> edges, sl::RandomKey step,
                                    Index micro_batch) {
  sl::RandomKey const own = step.fork(1 + micro_batch);
  sl::RandomKey const coins = own.fork(0);
  examples_.clear();
  for (Edge const& edge : edges) {
    bool const replaces_source = objective_.corruption == Corruption::both
                                     ? draw_below(coins, size(), 2) == 0
                                     : objective_.corruption == Corruption::source;
    examples_.push_back({replaces_source ? source : destination, edge, size()});
  }
  std::ranges::sort(examples_, {}, [](Example const& example) {
    return std::tuple{example.corrupted, example.edge.relation, example.arrival};
  });
  rivals_.clear();
  if (objective_.in_batch_negatives > 0) draw_rivals(own.fork(1));

  ids_.clear();
  for (Side const side : {source, destination}) {
    for (Example const& example : examples_) ids_.push_back(end_of(example.edge, side));
  }
  sl::RandomKey const shared = step.fork(0);
  for (Index i = 0; i < objective_.random_negatives; ++i)
    ids_.push_back(draw_below(shared, i, entities_));
  return ids_;
}

/// An edge's in-batch negatives are the start of a shuffle of the other edges of its relation.
void Scorer::draw_rivals(sl::RandomKey key) {
  std::map<Index, std::vector<Index>> by_relation;
  for (Index i = 0; i < size(); ++i) by_relation[examples_[i].edge.relation].push_back(i);
  for (Index i = 0; i < size(); ++i) {
    std::vector<Index>& pool = by_relation[examples_[i].edge.relation];
    std::swap(*std::ranges::find(pool, i), pool.back());
    Index const others = std::ssize(pool) - 1;
    Index const first = std::ssize(rivals_);
    for (Index k = 0; k < std::min(objective_.in_batch_negatives, others); ++k) {
      std::swap(pool[k], pool[k + draw_below(key, first + k, others - k)]);
      rivals_.push_back(pool[k]);
    }
    examples_[i].rivals = {first, std::ssize(rivals_)};
  }
}

Index Scorer::pitch() const {
  return 1 + std::min(objective_.in_batch_negatives, size()) + objective_.random_negatives;
}

bool Scorer::share_negatives(Example const& a, Example const& b) const {
  return a.corrupted == b.corrupted && (config_.operators[a.corrupted] == Operator::identity ||
                                        a.edge.relation == b.edge.relation);
}

float Scorer::loss(Parameters<float const> values, Parameters<float> gradients) {
  std::vector<Index> relations(examples_.size());
  std::ranges::transform(examples_, relations.begin(),
                         [](auto const& e) { return e.edge.relation; });
  Index const side_size = size() * config_.width;
  for (Side const side : {source, destination})
    ends_[side].encode(side, values.relations[side], values.entities + side * side_size, relations);
  scores_.resize(size() * pitch());

  float sum = objective_.n3 > 0 ? penalty(values, gradients) : 0;
  for (sl::Range group{0, 0}; group.end < size(); group.begin = group.end) {
    while (group.end < size() && share_negatives(examples_[group.begin], examples_[group.end]))
      ++group.end;
    sum += loss_of_group(group, values, gradients);
  }
  for (Side const side : {source, destination})
    ends_[side].backward(gradients.relations[side], gradients.entities + side * side_size);
  return sum;
}

/// One matrix product scores all of a group's examples against the random negatives.
float Scorer::loss_of_group(sl::Range group, Parameters<float const> values,
                            Parameters<float> gradients) {
  Example const& first = examples_[group.begin];
  Side const side = first.corrupted;
  Index const at = 2 * size() * config_.width;
  negatives_.encode(side, values.relations[side], values.entities + at,
                    std::vector<Index>(objective_.random_negatives, first.edge.relation));
  float* const random_scores = scores_.data() + pitch() - negatives_.size();
  ends_[other(side)].score_all(group, negatives_, random_scores, pitch());
  float sum = 0;
  for (Index i = 0; i < group.size(); ++i)
    sum += loss_of_example(group.begin + i, random_scores + i * pitch());
  ends_[other(side)].score_all_backward(group, negatives_, random_scores, pitch());
  negatives_.backward(gradients.relations[side], gradients.entities + at);
  return sum;
}

/// An edge's own score and its rivals' go just before the `line` of random ones, so nothing is
/// padded.
float Scorer::loss_of_example(Index example, float* line) {
  sl::Range const rivals = examples_[example].rivals;
  Encoded& replaced = ends_[examples_[example].corrupted];
  Encoded& kept = ends_[other(examples_[example].corrupted)];
  Index const count = 1 + rivals.size();
  auto const partner = [&](Index k) { return k == 0 ? example : rivals_[rivals.begin + k - 1]; };
  std::span const scores{line - count, line + negatives_.size()};
  for (Index k = 0; k < count; ++k) scores[k] = kept.score(example, replaced, partner(k));
  float const loss =
      take_loss(objective_.loss, scores, objective_.temperature, 1 / static_cast<float>(size()));
  for (Index k = 0; k < count; ++k) kept.score_backward(example, replaced, partner(k), scores[k]);
  return loss;
}

/// The penalty falls on both ends of each edge, and on its relation's vectors.
float Scorer::penalty(Parameters<float const> values, Parameters<float> gradients) const {
  Index const n = config_.width;
  float const weight = objective_.n3 / static_cast<float>(size());
  bool const is_complex = std::ranges::count(config_.operators, Operator::complex) > 0;
  float sum = 0;
  auto const loop = [&](sl::Range rows) {
    for (Side const side : {source, destination}) {
      Operator const op = config_.operators[side];
      for (Index row = rows.begin; row < rows.end; ++row) {
        Index const at = (side * size() + row) * n;
        sum += n3_penalty(weight, is_complex, values.entities + at, gradients.entities + at, n);
        if (op == Operator::identity || op == Operator::linear) continue;
        Index const r = examples_[row].edge.relation * n;
        sum += n3_penalty(weight, op == Operator::complex, values.relations[side] + r,
                          gradients.relations[side] + r, n);
      }
    }
  };
  examples::run_vectorised(loop, {0, size()});
  return sum;
}

}  // namespace kg
