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
  [[nodiscard]] Index row_width() const { return gradient.width; }

  template <class Pack>
  SHARDLIB_INLINE void row(Index i) const {
    ScalarPack total{0};
    for (Index first = 0; first < gradient.width; first += block_size) {
      SegmentBlock<Pack> const block{gradient, i, first};
      int const length = block_length(first, gradient.width);
      if (norm == Norm::max) {
        total = fold_columns<Pack>(block, {0, length}, total.sum(), LargerMagnitude{});
      } else {
        total = total + sum_block<Pack>(Terms<Pack>{block, norm}, 0, length);
      }
    }
    once<Pack>([&] { out[i] = total.sum(); });
  }

  [[nodiscard]] bool may_hold_rows() const {
    return norm == Norm::l2 && gradient.dtype == DType::float32;
  }

  /// In a large table most rows are used once, and all such rows of a bag have the same gradient.
  template <class Pack, int Count>
  SHARDLIB_INLINE void held_rows(Range rows) const {
    struct Known {
      std::uint64_t term;
      float measure;
    };
    constexpr Index most_known = 4096;
    Known known[most_known];
    Index const used = rows.size() < 4 * most_known ? 1 : most_known;
    for (Index i = 0; i < used; ++i) known[i].term = ~std::uint64_t{0};
    for (Index i = rows.begin; i < rows.end; ++i) {
      Index const k = gradient.start(i);
      Index const id = gradient.start(i + 1) == k + 1 ? gradient.id(k) : no_row;
      if (static_cast<std::uint64_t>(id) >> 31 != 0) {
        out[i] = sum_squares<Pack, Count>(i);
        continue;
      }
      std::uint64_t const term =
          static_cast<std::uint64_t>(id) << 32 | bit_cast<std::uint32_t>(gradient.weight(k));
      Known& slot = known[id & (used - 1)];
      if (slot.term != term) slot = {term, sum_squares<Pack, Count>(i)};
      out[i] = slot.measure;
    }
  }

  template <class Pack, int Count>
  [[nodiscard]] SHARDLIB_INLINE float sum_squares(Index i) const {
    HeldRow<Pack, Count> row;
    row.sum(gradient, i);
    SHARDLIB_UNROLL
    for (Pack& pack : row.packs) pack = pack * pack;
    return row.total();
  }

  template <class Pack>
  struct Terms {
    SegmentBlock<Pack> const& block;
    Norm norm;

    template <class Part>
    [[nodiscard]] SHARDLIB_INLINE Part term(Index j) const {
      Part const value = block.template term<Part>(j);
      return norm == Norm::l2 ? value * value : value.abs();
    }
  };
};

/// What a column adds to its row's seed.
SHARDLIB_INLINE std::uint32_t column_seed(Index column) {
  return static_cast<std::uint32_t>(column) * 0x9e3779b9U;
}

/// Adds noise of up to one step of a 16-bit dtype, so that the store which follows rounds up or
/// down with the chances that make it unbiased. The loop has no branch, so that it is vectorised.
template <class Pack>
SHARDLIB_INLINE Pack dithered(Pack const& pack, DType dtype, std::uint32_t seed) {
  bool const is_bf16 = dtype == DType::bfloat16;
  std::uint32_t const fraction = is_bf16 ? 0xffffU : 0x1fffU;
  // Below this lie fp16's subnormals, which have a fixed step.
  std::uint32_t const least_normal = is_bf16 ? 0 : 0x38800000U;
  alignas(access_bytes) float values[Pack::width];
  alignas(access_bytes) float offsets[Pack::width];
  pack.store(values, 0);
  for (int i = 0; i < Pack::width; ++i) {
    std::uint32_t noise = seed + column_seed(i);
    noise = (noise ^ noise >> 16) * 0x7feb352dU;
    noise = (noise ^ noise >> 15) * 0x846ca68bU >> 16;
    auto const bits = bit_cast<std::uint32_t>(values[i]);
    std::uint32_t const magnitude = bits & 0x7fffffffU;
    std::uint32_t const is_subnormal = 0U - ((magnitude - least_normal) >> 31);
    std::uint32_t const is_number = 0U - ((magnitude - 0x7f800000U) >> 31);
    std::uint32_t const dropped = fraction & is_number & ~is_subnormal;
    values[i] = bit_cast<float>((bits + (noise & dropped)) & ~dropped);
    offsets[i] = static_cast<float>(static_cast<int>((noise - 0x8000U) & is_subnormal)) * 0x1p-40F;
  }
  return is_bf16 ? Pack::load(values, 0) : Pack::load(values, 0) + Pack::load(offsets, 0);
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

  /// One block of a row.
  template <class Pack>
  struct Block {
    TouchedRows const& touched;
    SegmentBlock<Pack> const& sums;
    /// Where it starts in the weights and the state.
    Index at;

    template <class Part>
    [[nodiscard]] SHARDLIB_INLINE Part gradient(Index j) const {
      return sums.template term<Part>(j) * touched.plan->gradient_factor;
    }

    template <class Part>
    [[nodiscard]] SHARDLIB_INLINE Part term(Index j) const {
      Part const weight = Part::load(touched.weights, at + j);
      return Rule::term(weight, gradient<Part>(j), touched.plan->coefficients);
    }
  };

  /// The sum of the rule's terms over this shard's columns.
  template <class Pack>
  [[nodiscard]] SHARDLIB_INLINE float sum_terms(Index i) const {
    float total = 0;
    for (Index first = 0; first < gradient.width; first += block_size) {
      SegmentBlock<Pack> const sums{gradient, i, first};
      Block<Pack> const block{*this, sums, places[i] * gradient.width + first};
      total = ieee::add(total, sum_block<Pack>(block, 0, block_length(first, gradient.width)));
    }
    return total;
  }
};

/// For a table whose columns are split: this shard's share of each row's terms.
template <class Rule>
struct SumRowTerms {
  TouchedRows<Rule> touched;
  float* out;

  [[nodiscard]] SHARDLIB_INLINE bool is_aligned() const { return touched.is_aligned(); }
  [[nodiscard]] Index row_width() const { return touched.gradient.width; }

  template <class Pack>
  SHARDLIB_INLINE void row(Index i) const {
    float const sum =
        touched.plan->skip || touched.rows[i] == no_row ? 0 : touched.template sum_terms<Pack>(i);
    once<Pack>([&] { out[i] = sum; });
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
  /// If the table has open ids, each row's id, which keys the rounding in place of its number.
  Index const* ids = nullptr;

  [[nodiscard]] SHARDLIB_INLINE bool is_aligned() const { return touched.is_aligned(); }
  [[nodiscard]] Index row_width() const { return touched.gradient.width; }

  template <class Pack>
  SHARDLIB_INLINE void row(Index i) const {
    if (touched.plan->skip || touched.rows[i] == no_row) return;
    Index const width = touched.gradient.width;
    if (i + lookahead < touched.count) prefetch_row(touched.places[i + lookahead]);
    // A lane has no registers to spare for a copy that it would not change.
    using Coefficients = typename Rule::Coefficients;
    std::conditional_t<is_gpu_pack<Pack> && !HasRowState<Rule>, Coefficients const&, Coefficients>
        coefficients = touched.plan->coefficients;
    if constexpr (HasRowState<Rule>) {
      float const sum = term_sums != nullptr ? term_sums[i] : touched.template sum_terms<Pack>(i);
      float& kept = touched.row_state[touched.places[i]];
      float state = kept;
      coefficients =
          Rule::for_row(state, ieee::divide(sum, static_cast<float>(table_width)), coefficients);
      once<Pack>([&] { kept = state; });
    }
    std::uint32_t const seed = touched.weights.is_16_bit() ? seed_of(touched.rows[i]) : 0;
    for (Index first = 0; first < width; first += block_size) {
      SegmentBlock<Pack> const sums{touched.gradient, i, first};
      Block<Pack> const block{touched, sums, touched.places[i] * width + first};
      Range const columns{0, block_length(first, width)};
      if (!is_gpu_pack<Pack> && !touched.weights.is_16_bit()) {
        // With a constant dtype, a CPU's loop has no branch.
        apply_to<Pack>(columns, Advance<Pack>{block, coefficients, DType::float32, 0});
      } else {
        apply_to<Pack>(columns, Advance<Pack>{block, coefficients, touched.weights.dtype,
                                              seed + column_seed(first_column + first)});
      }
    }
  }

  [[nodiscard]] bool may_hold_rows() const {
    return touched.weights.dtype == DType::float32 && touched.gradient.dtype == DType::float32;
  }

  /// It sums each gradient once, where `row` does so for the row's state and again for its weights.
  template <class Pack, int Count>
  SHARDLIB_INLINE void held_rows(Range rows) const {
    using Row = HeldRow<Pack, Count>;
    auto const plan = *touched.plan;
    auto* const weights = static_cast<float*>(touched.weights.data);
    constexpr Index row_bytes = Row::width * Index{sizeof(float)};
    constexpr Index ahead =
        lines_in_flight * cache_line_bytes / (row_bytes * (1 + state_count<Rule>)) + 1;
    for (Index i = rows.begin; i < rows.end && !plan.skip; ++i) {
      if (i + ahead < touched.count) {
        Index const next = touched.places[i + ahead];
        prefetch<CacheLevel::first>(weights + next * Row::width, row_bytes);
        for (int k = 0; k < state_count<Rule>; ++k)
          prefetch<CacheLevel::first>(touched.state[k] + next * Row::width, row_bytes);
        if constexpr (HasRowState<Rule>) prefetch<CacheLevel::first>(touched.row_state + next, 1);
      }
      if (touched.rows[i] == no_row) continue;
      Index const at = touched.places[i] * Row::width;
      Row gradient;
      gradient.sum(touched.gradient, i);
      SHARDLIB_UNROLL
      for (Pack& pack : gradient.packs) pack = pack * plan.gradient_factor;
      auto coefficients = plan.coefficients;
      if constexpr (HasRowState<Rule>) {
        Row terms;
        SHARDLIB_UNROLL
        for (int j = 0; j < Count; ++j)
          terms.packs[j] = Rule::term(Pack::load(weights, at + j * Pack::width), gradient.packs[j],
                                      coefficients);
        float const sum = term_sums != nullptr ? term_sums[i] : terms.total();
        coefficients =
            Rule::for_row(touched.row_state[touched.places[i]],
                          ieee::divide(sum, static_cast<float>(table_width)), coefficients);
      }
      SHARDLIB_UNROLL
      for (int j = 0; j < Count; ++j)
        advance(touched, DType::float32, at + j * Pack::width, gradient.packs[j], coefficients)
            .store(weights, at + j * Pack::width);
    }
  }

 private:
  /// Updates a pack of the state, and returns the weights that go with it.
  template <class Pack>
  SHARDLIB_INLINE static Pack advance(TouchedRows<Rule> const& rows, DType dtype, Index at,
                                      Pack const& gradient,
                                      typename Rule::Coefficients const& coefficients) {
    Pack state[state_slots<Rule>];
    for (int k = 0; k < state_count<Rule>; ++k) state[k] = Pack::load(rows.state[k], at);
    Pack weight = Pack::load(FloatArray{rows.weights.data, dtype}, at);
    Rule::advance(weight, gradient, state, coefficients);
    for (int k = 0; k < state_count<Rule>; ++k) state[k].store(rows.state[k], at);
    return weight;
  }

  /// What is in flight from memory, in rows and in lines (`bench/run embedding`).
  static constexpr Index lookahead = 12;
  static constexpr Index lines_in_flight = 120;

  SHARDLIB_INLINE void prefetch_row(Index row) const {
    Index const width = touched.gradient.width;
    Index const length = width < 4 * block_size ? width : 4 * block_size;
    prefetch(touched.weights, row * width, length);
    for (int k = 0; k < state_count<Rule>; ++k) prefetch({touched.state[k]}, row * width, length);
    if constexpr (HasRowState<Rule>) prefetch({touched.row_state}, row, 1);
  }

  /// The noise is keyed by the update and the element's place in the whole table.
  [[nodiscard]] SHARDLIB_INLINE std::uint32_t seed_of(Index row) const {
    Index const id = ids != nullptr ? ids[row] : first_row + row;
    return static_cast<std::uint32_t>(rounding.fork(touched.plan->update).bits(id));
  }

  template <class Pack>
  using Block = typename TouchedRows<Rule>::template Block<Pack>;

  template <class Pack>
  struct Advance {
    Block<Pack> block;
    typename Rule::Coefficients const& coefficients;
    DType dtype;
    std::uint32_t seed;

    template <class Part>
    SHARDLIB_INLINE void apply(Index j) const {
      TouchedRows<Rule> const& rows = block.touched;
      FloatArray const weights{rows.weights.data, dtype};
      Index const at = block.at + j;
      Part weight = advance(rows, dtype, at, block.template gradient<Part>(j), coefficients);
      if (weights.is_16_bit()) weight = dithered(weight, dtype, seed + column_seed(j));
      weight.store(weights, at);
    }
  };
};

}  // namespace shardlib::detail
