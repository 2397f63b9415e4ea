#pragma once

#include <shardlib/parallel/experts.hpp>
#include <shardlib/tensor/mesh_layout.hpp>

#include <algorithm>
#include <cmath>
#include <limits>

#include "support/harness.hpp"

namespace test {

/// A layer of experts in which any rank can work out what every other has.
struct ExpertLayer {
  Index experts = 5;
  Index top_k = 3;
  Index width = 19;
  Index alignment = 1;
  /// Rank 1 has no tokens, and the others more or fewer than this.
  Index base_tokens = 7;
  /// If it is set, every choice is this expert.
  std::optional<Index> only_expert{};
  bool is_in_groups_memory = true;
  bool accumulates = false;

  [[nodiscard]] Index tokens(int rank) const { return rank == 1 ? 0 : base_tokens + rank % 3; }

  /// Expert 2 is never chosen, and a token may choose one twice.
  [[nodiscard]] Index id(int rank, Index choice) const {
    Index const drawn = (choice * choice / 3 + choice * 7 + Index{rank} * 3) % experts;
    return only_expert.value_or(drawn == 2 ? 0 : drawn);
  }

  /// It has few bits, so every dtype holds it.
  static float input(int rank, Index i) {
    return static_cast<float>((i * 37 + Index{rank} * 11) % 127 - 63) / 32;
  }
  static float weight(int rank, Index choice) { return input(rank + 1, choice * 5) / 3; }
  static float gradient(int rank, Index i) { return input(rank + 2, i * 3) / 7; }
  template <class T>
  static float result(Index expert, float x) {
    return T{x / (1.3F + static_cast<float>(expert))};
  }
};

/// Runs every call with the given dtypes of rows, results and sums, and checks it by plain loops.
template <class Row, class Result, class Sum>
class ExpertCheck {
 public:
  ExpertCheck(Group const& world, ExpertLayer const& layer, Stream stream)
      : world_{world}, layer_{layer}, stream_{stream} {
    dispatcher_.route(routing_, upload(world_, tabulate<int>(choices_, &ExpertLayer::id)), stream_);
    CHECK(routing_.tokens() == layer_.tokens(rank_));
    list_arrivals();
  }

  /// Returns the weights' gradient, whose bits no loop here predicts.
  std::vector<float> run() {
    auto const weights = upload(world_, tabulate<float>(choices_, ExpertLayer::weight));
    auto const tokens = upload(world_, tabulate<Row>(elements_, ExpertLayer::input));
    auto const rows = experts_side<Row>();
    dispatcher_.dispatch(routing_, tokens, rows, stream_);
    check_arrived(rows,
                  [](Arrival const& row, Index i) { return ExpertLayer::input(row.rank, i); });

    auto const results = experts_side<Result>();
    upload(world_, results.data(), results_of(download(world_, rows)));
    auto const kept = upload(world_, std::vector<Result>(choices_ * layer_.width));
    auto const output = upload(world_, std::vector<Sum>(elements_, Sum{1.0F}));
    sl::TokenSumOptions const options{layer_.accumulates};
    dispatcher_.combine_and_keep(routing_, results, weights, output, kept, options, stream_);
    check_sums(output, true);
    upload(world_, output.data(), std::vector<Sum>(elements_, Sum{1.0F}));
    dispatcher_.combine(routing_, results, weights, output, options, stream_);
    check_sums(output, true);
    upload(world_, output.data(), std::vector<Sum>(elements_, Sum{1.0F}));
    dispatcher_.dispatch_backward(routing_, results, output, options, stream_);
    check_sums(output, false);

    auto const gradient = upload(world_, tabulate<float>(elements_, ExpertLayer::gradient));
    auto const weight_gradient = upload(world_, std::vector<float>(choices_));
    auto const result_gradient = experts_side<Row>();
    dispatcher_.combine_backward(routing_, gradient, weights, kept, result_gradient,
                                 weight_gradient, stream_);
    check_arrived(result_gradient, [](Arrival const& row, Index i) {
      return ExpertLayer::gradient(row.rank, i) * ExpertLayer::weight(row.rank, row.choice);
    });
    return checked_weight_gradient(download(world_, weight_gradient));
  }

 private:
  static constexpr float unwritten = std::numeric_limits<float>::quiet_NaN();

  /// A row on the experts' side. Padding has no rank.
  struct Arrival {
    int rank = -1;
    Index choice = 0;
  };

  template <class T, class Function>
  std::vector<T> tabulate(Index count, Function function) const {
    std::vector<T> values(static_cast<std::size_t>(count));
    for (Index i = 0; i < count; ++i) {
      if constexpr (std::is_integral_v<T>) {
        values[i] = static_cast<T>((layer_.*function)(rank_, i));
      } else {
        values[i] = T{function(rank_, i)};
      }
    }
    return values;
  }

  void list_arrivals() {
    sl::Range const held = sl::even_share(layer_.experts, rank_, world_.size());
    CHECK(dispatcher_.experts() == held);
    for (Index expert = held.begin; expert < held.end; ++expert) {
      Index const start = std::ssize(arrivals_);
      for (int source = 0; source < world_.size(); ++source) {
        Index const first = std::ssize(arrivals_);
        for (Index choice = 0; choice < layer_.tokens(source) * layer_.top_k; ++choice) {
          if (layer_.id(source, choice) == expert) arrivals_.push_back({source, choice});
        }
        Index const end = std::ssize(arrivals_);
        CHECK(routing_.rows(expert - held.begin, source) == sl::Range{first, end});
        if (source == world_.size() - 1)
          CHECK(routing_.rows(expert - held.begin) == sl::Range{start, end});
        while (std::ssize(arrivals_) % layer_.alignment != 0) arrivals_.emplace_back();
      }
    }
    CHECK(routing_.rows() == std::ssize(arrivals_));
  }

  template <class T>
  sl::Buffer<T, Place> experts_side() const {
    Index const count = sl::expert_buffer_rows(options_, world_.size()) * layer_.width;
    // One rank's ordinary memory is enough to make all of them stage their rows.
    auto buffer = world_.allocate<T>(count);
    if (!layer_.is_in_groups_memory && rank_ == 0) buffer = {count, world_.stream()};
    upload(world_, buffer.data(), std::vector<T>(static_cast<std::size_t>(count), T{unwritten}));
    return buffer;
  }

  template <class Expected>
  void check_arrived(sl::Buffer<Row, Place> const& rows, Expected expected) const {
    std::vector<Row> wanted(static_cast<std::size_t>(rows.size()), Row{unwritten});
    for (Index at = 0; Arrival const& row : arrivals_) {
      Index const first = row.choice / layer_.top_k * layer_.width;
      for (Index i = first; i < first + layer_.width; ++i)
        wanted[at++] = Row{row.rank < 0 ? 0 : expected(row, i)};
    }
    CHECK(same_bits(download(world_, rows), wanted));
  }

  [[nodiscard]] std::vector<Result> results_of(std::vector<Row> const& rows) const {
    std::vector<Result> results(rows.size(), Result{unwritten});
    for (Index at = 0; Arrival const& row : arrivals_) {
      Index const expert = row.rank < 0 ? 0 : layer_.id(row.rank, row.choice);
      for (Index i = at; row.rank >= 0 && i < at + layer_.width; ++i)
        results[i] = Result{ExpertLayer::result<Result>(expert, rows[i])};
      at += layer_.width;
    }
    return results;
  }

  [[nodiscard]] float result(Index choice, Index i) const {
    return ExpertLayer::result<Result>(layer_.id(rank_, choice), ExpertLayer::input(rank_, i));
  }

  /// Each product and each sum is found in double precision, and then rounded once.
  void check_sums(sl::Buffer<Sum, Place> const& output, bool is_weighted) const {
    std::vector<float> wanted(static_cast<std::size_t>(elements_));
    for (Index token = 0; token < layer_.tokens(rank_); ++token) {
      std::vector<std::pair<Index, Index>> by_expert;
      for (Index choice = token * layer_.top_k; choice < (token + 1) * layer_.top_k; ++choice)
        by_expert.emplace_back(layer_.id(rank_, choice), choice);
      std::sort(by_expert.begin(), by_expert.end());
      for (Index i = token * layer_.width; i < (token + 1) * layer_.width; ++i) {
        for (auto const& [expert, choice] : by_expert) {
          double const weight = is_weighted ? ExpertLayer::weight(rank_, choice) : 1;
          double const product = static_cast<float>(weight * result(choice, i));
          wanted[i] = static_cast<float>(wanted[i] + product);
        }
        if (layer_.accumulates) wanted[i] += 1;
      }
    }
    CHECK(same_bits(download(world_, output), std::vector<Sum>(wanted.begin(), wanted.end())));
  }

  [[nodiscard]] std::vector<float> checked_weight_gradient(std::vector<float> found) const {
    Index wrong = 0;
    for (Index choice = 0; choice < choices_; ++choice) {
      double sum = 0;
      Index const first = choice / layer_.top_k * layer_.width;
      for (Index i = first; i < first + layer_.width; ++i)
        sum += double{ExpertLayer::gradient(rank_, i)} * result(choice, i);
      wrong += std::abs(found[choice] - sum) < 1e-7 * static_cast<double>(layer_.width) ? 0 : 1;
    }
    CHECK(wrong == 0);
    return found;
  }

  Group world_;
  ExpertLayer layer_;
  Stream stream_;
  int rank_ = world_.rank();
  Index choices_ = layer_.tokens(rank_) * layer_.top_k;
  Index elements_ = layer_.tokens(rank_) * layer_.width;
  sl::DispatchOptions options_{
      .experts = layer_.experts,
      .top_k = layer_.top_k,
      .width = layer_.width,
      .max_tokens = layer_.base_tokens + 2,
      .capacity = (layer_.base_tokens + 2) * layer_.top_k * std::max(world_.size() - 1, 1),
      .dtype = sl::dtype_of<Result>,
      .alignment = layer_.alignment};
  sl::ExpertDispatcher<Place> dispatcher_{world_, options_};
  sl::ExpertRouting<Place> routing_ = dispatcher_.make_routing();
  std::vector<Arrival> arrivals_;
};

template <class Row = sl::bf16, class Result = float, class Sum = float>
std::vector<float> check_experts(Group const& world, ExpertLayer const& layer,
                                 std::optional<Stream> stream = {}) {
  return ExpertCheck<Row, Result, Sum>{world, layer, stream.value_or(world.stream())}.run();
}

}  // namespace test
