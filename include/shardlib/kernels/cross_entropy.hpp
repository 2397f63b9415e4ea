#pragma once

#include <shardlib/kernels/exponential.hpp>
#include <shardlib/kernels/tokens.hpp>

#include <cmath>
#include <cstdint>

namespace shardlib::detail {

/// The sum of e^logit over some columns, as `sum` times e^`peak`, which cannot overflow.
struct Exponentials {
  /// It is finite, so that a logit of minus infinity lies below it.
  static constexpr float lowest_peak = -0x1.fffffep127F;

  float peak = lowest_peak;
  float sum = 0;

  /// Over the columns of `count` parts, which lie `stride` apart. They are added in that order.
  template <class Part>
  SHARDLIB_INLINE static Exponentials of_all(Part const* parts, Index count, Index stride) {
    ScalarPack top{lowest_peak};
    for (Index i = 0; i < count; ++i) top = top.max(parts[i * stride].peak);
    double total = 0;
    for (Index i = 0; i < count; ++i) {
      Part const& part = parts[i * stride];
      total += (exponential(part.peak - top) * part.sum).sum();
#ifndef __CUDA_ARCH__
      SHARDLIB_PIN(total);  // fast-math could regroup the parts by their count, which a degree sets
#endif
    }
    return {top.sum(), static_cast<float>(total)};
  }
};

/// What one grain, or all of them together, know of a token.
struct TokenSummary {
  static constexpr std::int32_t ignored = -1;
  static constexpr std::int32_t outside = -2;
  /// Ranks were given different targets.
  static constexpr std::int32_t disputed = -3;

  float peak;
  float sum;
  /// Zero in a grain that lacks it.
  float target_logit;
  /// An id, or one of the above.
  std::int32_t target;

  [[nodiscard]] SHARDLIB_INLINE bool is_faulty() const { return target < ignored; }

  [[nodiscard]] SHARDLIB_INLINE float loss() const {
    if (target < 0) return is_faulty() ? not_a_number() : 0;
    return ieee::add(::logf(sum), ieee::subtract(peak, target_logit));
  }
};

struct ShiftedExponentials {
  FloatArray logits;
  float peak;

  template <class Pack>
  [[nodiscard]] SHARDLIB_INLINE Pack term(Index i) const {
    return exponential(Pack::load(logits, i) - peak);
  }
};

/// Finds the exponentials of each tile of the logits.
struct SumTiles {
  FloatArray logits;
  Index pitch;
  Tiles tiles;
  Exponentials* of_tiles;

  [[nodiscard]] SHARDLIB_INLINE bool is_aligned() const { return are_rows_aligned(logits, pitch); }

  template <class Pack>
  SHARDLIB_INLINE void row(Index tile) const {
    Range const columns = tiles.columns_of(tile);
    FloatArray const values = from_element(logits, tiles.row_of(tile) * pitch);
    ShiftedExponentials const terms{
        values,
        fold_columns<Pack>(ArrayTerms{values}, columns, Exponentials::lowest_peak, Larger{})};
    float sum = 0;
    SHARDLIB_NO_UNROLL
    for (Index i = columns.begin; i < columns.end; i += block_size) {
      prefetch(values, i + tiles.width, block_size);
      sum = ieee::add(sum, sum_block<Pack>(terms, i, block_length(i, columns.end)));
    }
    once<Pack>([&] { of_tiles[tile] = {terms.peak, sum}; });
  }
};

/// Writes what one grain knows of each token.
struct SummariseTokens {
  HeldIds vocabulary;
  TokenIds targets;
  Index ignored;
  FloatArray logits;
  Index pitch;
  Exponentials const* of_tiles;
  Index tiles_per_row;
  TokenSummary* summaries;

  SHARDLIB_HOST_DEVICE void operator()(Index token) const {
    auto const all = Exponentials::of_all(of_tiles + token * tiles_per_row, tiles_per_row, 1);
    Index const id = targets[token];
    TokenSummary summary{all.peak, all.sum, 0, TokenSummary::outside};
    if (vocabulary.has(id)) summary.target = static_cast<std::int32_t>(id);
    if (id == ignored) summary.target = TokenSummary::ignored;
    if (vocabulary.holds(id)) {
      summary.target_logit =
          ScalarPack::load(logits, token * pitch + id - vocabulary.held.begin).sum();
    }
    summaries[token] = summary;
  }
};

/// Joins the grains' summaries, which all ranks do alike.
struct JoinSummaries {
  TokenSummary const* of_grains;
  Index tokens;
  int grains;
  TokenSummary* joined;
  /// It may be null.
  float* losses;

  SHARDLIB_HOST_DEVICE void operator()(Index token) const {
    auto const all = Exponentials::of_all(of_grains + token, grains, tokens);
    TokenSummary summary{all.peak, all.sum, 0, of_grains[token].target};
    for (int grain = 0; grain < grains; ++grain) {
      TokenSummary const& part = of_grains[grain * tokens + token];
      summary.target_logit = ieee::add(summary.target_logit, part.target_logit);
      if (part.target != summary.target) summary.target = TokenSummary::disputed;
    }
    joined[token] = summary;
    if (losses != nullptr) losses[token] = summary.loss();
  }
};

/// Adds up the losses in two launches: `threads` partial sums, and then their mean.
struct AverageLosses {
  static constexpr Index threads = 64;

  struct Total {
    double loss;
    Index tokens;
  };

  TokenSummary const* joined;
  Index tokens;
  /// One for each thread, and then the sum of them all.
  Total* totals;
  bool finishes;
  /// Either may be null.
  float* mean;
  float* sum;

  SHARDLIB_HOST_DEVICE void operator()(Index thread) const {
    if (finishes) return finish();
    Total own{0, 0};
    for (Index token = thread; token < tokens; token += threads) {
      own.loss += joined[token].loss();
      own.tokens += joined[token].target == TokenSummary::ignored ? 0 : 1;
    }
    totals[thread] = own;
  }

  SHARDLIB_INLINE void finish() const {
    Total all{0, 0};
    for (Index i = 0; i < threads; ++i)
      all = {all.loss + totals[i].loss, all.tokens + totals[i].tokens};
    totals[threads] = all;
    if (sum != nullptr) *sum = static_cast<float>(all.loss);
    if (mean == nullptr) return;
    *mean = all.tokens == 0 ? 0 : static_cast<float>(all.loss / static_cast<double>(all.tokens));
  }
};

/// gradient = (the softmax - 1 at the target) * the gradient of the token's loss. Its tiles span
/// the pitch, and the columns that hold no id get zeros.
struct WriteLogitGradients {
  HeldIds vocabulary;
  Tiles tiles;
  FloatArray logits;
  FloatArray gradient;
  TokenSummary const* joined;
  /// It is null for the gradient of the sum.
  AverageLosses::Total const* total;
  /// Either may be null.
  float const* loss_gradients;
  float const* scale;

  [[nodiscard]] SHARDLIB_INLINE bool is_aligned() const {
    return are_rows_aligned(logits, tiles.columns) && are_rows_aligned(gradient, tiles.columns);
  }

  template <class Pack>
  SHARDLIB_INLINE void row(Index tile) const {
    Index const token = tiles.row_of(tile);
    TokenSummary const summary = joined[token];
    Range const columns = tiles.columns_of(tile);
    FloatArray const to = from_element(gradient, token * tiles.columns);
    Index const held = vocabulary.held.size();
    if (summary.target == TokenSummary::ignored || columns.begin >= held)
      return apply_to<Pack>(columns, FillRow{to, 0});

    float const factor = summary.is_faulty() ? not_a_number() : loss_gradient(token);
    ShiftedExponentials const terms{from_element(logits, token * tiles.columns), summary.peak};
    Range const used{columns.begin, held < columns.end ? held : columns.end};
    Index const target = summary.target - vocabulary.held.begin;
    apply_to<Pack>(used, Scaled{terms, ieee::divide(factor, summary.sum), to});
    apply_to<ScalarOf<Pack>>({used.end, columns.end}, FillRow{to, 0});
    if (target < used.begin || target >= used.end) return;
    // In place the target's logit is gone by now, but the summary has it.
    ScalarPack const own = exponential(ScalarPack{summary.target_logit} - summary.peak);
    once<Pack>([&] { ((own / summary.sum - 1) * factor).store(to, target); });
  }

  [[nodiscard]] SHARDLIB_INLINE float loss_gradient(Index token) const {
    float const factor = scale == nullptr ? 1 : *scale;
    if (loss_gradients != nullptr) return ieee::multiply(factor, loss_gradients[token]);
    return total == nullptr ? factor : ieee::divide(factor, static_cast<float>(total->tokens));
  }

  struct Scaled {
    ShiftedExponentials terms;
    float factor;
    FloatArray to;

    [[nodiscard]] SHARDLIB_INLINE bool is_16_bit() const {
      return terms.logits.is_16_bit() && to.is_16_bit();
    }

    template <class Pack>
    SHARDLIB_INLINE void apply(Index i) const {
      (terms.term<Pack>(i) * factor).store(to, i);
    }
  };
};

}  // namespace shardlib::detail
