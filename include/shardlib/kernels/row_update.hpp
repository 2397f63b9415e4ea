#pragma once

#include <shardlib/core/random.hpp>
#include <shardlib/kernels/norm.hpp>
#include <shardlib/kernels/rows.hpp>
#include <shardlib/kernels/rule.hpp>

// The passes of a sparse step. None stores a row's gradient: each sums it again from the batch's
// gradients, which are few and in cache.

namespace shardlib::detail {

/// Writes what each touched row gives to a norm.
struct MeasureRows {
  RowSums gradient;
  Norm norm;
  float* out;

  [[nodiscard]] SHARDLIB_INLINE bool is_aligned() const { return gradient.is_aligned(); }

  template <class Pack>
  SHARDLIB_INLINE void row(Index i) const {
    ScalarPack total{0};
    for (Index first = 0; first < gradient.width; first += block_size) {
      RowBlock block;
      for (int j = block_length(first, gradient.width); j < block_size; ++j) block.values[j] = 0;
      gradient.template sum<Pack>(i, first, block.values);
      NormBlocks const terms{{block.values}, norm};
      float part = 0;
      if constexpr (Pack::width == 1) {
        part = terms.short_block(0, block_size);
      } else {
        part = terms.template block<Pack>(0);
      }
      total = norm == Norm::max ? total.larger_magnitude(part) : total + part;
    }
    out[i] = total.sum();
  }
};

/// Adds noise of up to one step of a 16-bit dtype, so that the store which follows rounds up or
/// down with the chances that make it unbiased.
SHARDLIB_INLINE float dithered(float value, DType dtype, std::uint32_t noise) {
  noise = (noise ^ noise >> 16) * 0x7feb352dU;
  noise = (noise ^ noise >> 15) * 0x846ca68bU;
  noise >>= 16;
  std::uint32_t const bits = bit_cast<std::uint32_t>(value);
  std::uint32_t const magnitude = bits & 0x7fffffffU;
  std::uint32_t const dropped = dtype == DType::bfloat16 ? 0xffffU : 0x1fffU;
  if (magnitude >= 0x7f800000U) return value;
  if (dtype == DType::float16 && magnitude < 0x38800000U) {  // subnormal, so of a fixed step
    return ieee::add(value, static_cast<float>(static_cast<int>(noise) - 0x8000) * 0x1p-40F);
  }
  return bit_cast<float>((bits + (noise & dropped)) & ~dropped);
}

/// A shard's touched rows, and all that a `RowRule` needs of them.
template <class Rule>
struct TouchedRows {
  using Coefficients = typename Rule::Coefficients;

  RowSums gradient;
  Index const* rows;
  /// Where each lies in `weights` and the state. It differs from `rows` only in a cache.
  Index const* places;
  Index count;
  FloatArray weights;
  float* state[state_slots<Rule>];
  float* row_state;
  UpdatePlan<Coefficients> const* plan;

  [[nodiscard]] SHARDLIB_INLINE bool is_aligned() const {
    return gradient.is_aligned() && are_rows_aligned(weights, gradient.width);
  }

  /// The sum of the rule's terms over this shard's columns.
  template <class Pack>
  [[nodiscard]] SHARDLIB_INLINE float sum_terms(Index i) const {
    float total = 0;
    for (Index first = 0; first < gradient.width; first += block_size) {
      RowBlock block;
      gradient.template sum<Pack>(i, first, block.values);
      Index const at = places[i] * gradient.width + first;
      int const length = block_length(first, gradient.width);
      int j = 0;
      for (; j + Pack::width <= length; j += Pack::width) to_terms<Pack>(block, j, at);
      for (; j < length; ++j) to_terms<ScalarPack>(block, j, at);
      for (; j < block_size; ++j) block.values[j] = 0;
      if constexpr (Pack::width == 1) {
        total = ieee::add(total, sum_short_block(Plain{block.values}, 0, block_size));
      } else {
        total = ieee::add(total, sum_block<Pack>(Plain{block.values}, 0));
      }
    }
    return total;
  }

 private:
  struct Plain {
    float const* values;

    template <class Pack>
    [[nodiscard]] SHARDLIB_INLINE Pack term(Index i) const {
      return Pack::load(values, i);
    }
  };

  template <class Pack>
  SHARDLIB_INLINE void to_terms(RowBlock& block, int j, Index at) const {
    Rule::term(Pack::load(weights, at + j), Pack::load(block.values, j) * plan->gradient_factor,
               plan->coefficients)
        .store(block.values, j);
  }
};

/// For a table whose columns are split: this shard's share of each row's terms.
template <class Rule>
struct SumRowTerms {
  TouchedRows<Rule> touched;
  float* out;

  [[nodiscard]] SHARDLIB_INLINE bool is_aligned() const { return touched.is_aligned(); }

  template <class Pack>
  SHARDLIB_INLINE void row(Index i) const {
    out[i] =
        touched.plan->skip || touched.rows[i] == no_row ? 0 : touched.template sum_terms<Pack>(i);
  }
};

template <class Rule>
struct UpdateRows {
  TouchedRows<Rule> touched;
  /// The sums of terms over all columns, if those are split.
  float const* term_sums;
  /// The table's width, and where the shard starts in it.
  Index table_width;
  Index first_row;
  Index first_column;
  RandomKey rounding;

  [[nodiscard]] SHARDLIB_INLINE bool is_aligned() const { return touched.is_aligned(); }

  template <class Pack>
  SHARDLIB_INLINE void row(Index i) const {
    if (touched.plan->skip || touched.rows[i] == no_row) return;
    Index const width = touched.gradient.width;
    if (i + lookahead < touched.count) prefetch_row(touched.places[i + lookahead]);
    auto coefficients = touched.plan->coefficients;
    if constexpr (HasRowState<Rule>) {
      float const sum = term_sums != nullptr ? term_sums[i] : touched.template sum_terms<Pack>(i);
      coefficients =
          Rule::for_row(touched.row_state[touched.places[i]],
                        ieee::divide(sum, static_cast<float>(table_width)), coefficients);
    }
    for (Index first = 0; first < width; first += block_size) {
      RowBlock block;
      touched.gradient.template sum<Pack>(i, first, block.values);
      Index const at = touched.places[i] * width + first;
      int const length = block_length(first, width);
      int j = 0;
      for (; j + Pack::width <= length; j += Pack::width) update<Pack>(block, j, at, coefficients);
      for (; j < length; ++j) update<ScalarPack>(block, j, at, coefficients);
      if (touched.weights.dtype != DType::float32)
        round_and_store<Pack>(block, length, i, first);
    }
  }

 private:
  /// Rows that are in flight from memory (`bench/run embedding`).
  static constexpr Index lookahead = 12;

  SHARDLIB_INLINE void prefetch_row(Index row) const {
    Index const width = touched.gradient.width;
    Index const length = width < 4 * block_size ? width : 4 * block_size;
    prefetch(touched.weights, row * width, length);
    for (int k = 0; k < state_count<Rule>; ++k) prefetch({touched.state[k]}, row * width, length);
    if constexpr (HasRowState<Rule>) prefetch({touched.row_state}, row, 1);
  }

  /// A 16-bit weight is left in the block, in place of its gradient.
  template <class Pack>
  SHARDLIB_INLINE void update(RowBlock& block, int j, Index at,
                              typename Rule::Coefficients const& coefficients) const {
    Pack state[state_slots<Rule>];
    for (int k = 0; k < state_count<Rule>; ++k) state[k] = Pack::load(touched.state[k], at + j);
    Pack weight = Pack::load(touched.weights, at + j);
    Rule::advance(weight, Pack::load(block.values, j) * touched.plan->gradient_factor, state,
                  coefficients);
    for (int k = 0; k < state_count<Rule>; ++k) state[k].store(touched.state[k], at + j);
    bool const is_wide = touched.weights.dtype == DType::float32;
    weight.store(is_wide ? static_cast<float*>(touched.weights.data) + at : block.values, j);
  }

  /// The noise is keyed by the update and the element's place in the whole table.
  template <class Pack>
  SHARDLIB_INLINE void round_and_store(RowBlock& block, int length, Index i, Index first) const {
    Index const row = touched.rows[i];
    auto const seed =
        static_cast<std::uint32_t>(rounding.fork(touched.plan->update).bits(first_row + row));
    for (int j = 0; j < length; ++j) {
      auto const column = static_cast<std::uint32_t>(first_column + first + j);
      block.values[j] =
          dithered(block.values[j], touched.weights.dtype, seed + column * 0x9e3779b9U);
    }
    Index const at = touched.places[i] * touched.gradient.width + first;
    int j = 0;
    for (; j + Pack::width <= length; j += Pack::width)
      Pack::load(block.values, j).store(touched.weights, at + j);
    for (; j < length; ++j) ScalarPack{block.values[j]}.store(touched.weights, at + j);
  }
};

}  // namespace shardlib::detail
