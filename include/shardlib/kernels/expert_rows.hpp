#pragma once

#include <shardlib/kernels/expert_choices.hpp>
#include <shardlib/kernels/row_blocks.hpp>

#include <type_traits>

// The kernels that move rows between tokens and their experts.

namespace shardlib::detail {

/// The experts' side of this rank's choices.
struct ChosenRows {
  FloatArray array;
  /// The rows lie as the experts have them. Otherwise `array` has them in sorted order.
  bool have_landed = false;
  /// Each rank's array, in place of the one.
  std::byte* const* owners = nullptr;

  [[nodiscard]] SHARDLIB_INLINE FloatArray of(ExpertChoice const& choice, Index width) const {
    return from_element({owners == nullptr ? array.data : owners[choice.owner], array.dtype},
                        (have_landed ? choice.landed : choice.sorted) * width);
  }
};

/// What a kernel over tokens and their choices works with.
struct TokenRows {
  Tiles tiles;
  Index top_k;
  ExpertChoice const* choices;
  /// Null for ones.
  float const* weights;
  FloatArray tokens;
  ChosenRows chosen;
  /// A CPU writes around its caches. All rows are then aligned.
  bool is_uncached = false;

  [[nodiscard]] SHARDLIB_INLINE bool is_aligned() const {
    return are_rows_aligned(tokens, tiles.columns) && are_rows_aligned(chosen.array, tiles.columns);
  }
  SHARDLIB_INLINE void finish() const { finish_uncached_stores(); }
};

/// Writes each token, times a weight, to the row of each of its choices.
struct SpreadTokens : TokenRows {
  /// The weighted rows are zeros, whatever the tokens hold.
  bool is_dropped = false;

  template <class Pack>
  SHARDLIB_INLINE void row(Index tile) const {
    Index const token = tiles.row_of(tile);
    for (Index at = token * top_k; at < (token + 1) * top_k; ++at) {
      FloatArray const to = chosen.of(choices[at], tiles.columns);
      if (is_dropped && weights != nullptr) {
        apply_to<Pack>(tiles.columns_of(tile), FillRow{to, 0});
        continue;
      }
      move_row<Pack>(tiles.columns_of(tile), from_element(tokens, token * tiles.columns), to,
                     weights == nullptr ? nullptr : weights + choices[at].given, is_uncached);
    }
  }
};

/// Writes to each token the sum of its choices' rows, each times a weight, in their order.
struct SumChoices : TokenRows {
  bool accumulates;
  /// Unless it is null, it gets the rows too, in their dtype and in sorted order.
  void* kept;

  [[nodiscard]] SHARDLIB_INLINE bool is_aligned() const {
    return TokenRows::is_aligned() && are_aligned(kept);
  }

  template <class Pack>
  SHARDLIB_INLINE void row(Index tile) const {
    Index const token = tiles.row_of(tile);
    Range columns = tiles.columns_of(tile);
    Terms const terms{*this, choices + token * top_k};
    // A CPU's tile is long, so it pays to find the rows only once.
    if (constexpr Index most = 16; holds_blocks<Pack> && top_k <= most) {
      Term found[most];
      for (Index i = 0; i < top_k; ++i) found[i] = terms[i];
      columns =
          apply_to_blocks(std::type_identity<Pack>{}, columns, sum_of<Term const*>(token, found));
    }
    apply_to<Pack>(columns, sum_of(token, terms));
    for (Index i = 0; kept != nullptr && i < top_k; ++i) {
      ExpertChoice const& choice = terms.choices[i];
      move_row<Pack>(tiles.columns_of(tile), chosen.of(choice, tiles.columns),
                     ChosenRows{{kept, chosen.array.dtype}}.of(choice, tiles.columns), nullptr,
                     is_uncached);
    }
  }

  struct Term {
    void* row;
    float weight;
  };

  /// Finds each of one token's terms when it is asked for.
  struct Terms {
    SumChoices const& kernel;
    ExpertChoice const* choices;

    SHARDLIB_INLINE Term operator[](Index i) const {
      return {kernel.chosen.of(choices[i], kernel.tiles.columns).data,
              kernel.weights == nullptr ? 1 : kernel.weights[choices[i].given]};
    }
  };

  template <class List>
  struct Sum {
    List terms;
    Index count;
    DType from_dtype;
    FloatArray to;
    bool accumulates;
    bool is_uncached;

    [[nodiscard]] SHARDLIB_INLINE bool is_16_bit() const {
      return from_dtype != DType::float32 && to.is_16_bit();
    }

    template <class Pack>
    SHARDLIB_INLINE void apply(Index i) const {
      Pack sum{0};
      for (Index at = 0; at < count; ++at) {
        Term const term = terms[at];
        FloatArray const from{term.row, from_dtype};
        sum = sum + Pack::load(from, i) * term.weight;
        fetch_ahead<Pack>(from, i);
      }
      if (accumulates) sum = Pack::load(to, i) + sum;
      put_pack(sum, to, i, is_uncached && !accumulates);
    }
  };

  template <class List>
  [[nodiscard]] SHARDLIB_INLINE Sum<List> sum_of(Index token, List terms) const {
    FloatArray const to = from_element(tokens, token * tiles.columns);
    return {terms, top_k, chosen.array.dtype, to, accumulates, is_uncached};
  }
};

/// For each choice and each tile, the dot product of the choice's row and its token's.
struct MultiplyChoices : TokenRows {
  float* products;

  template <class Pack>
  SHARDLIB_INLINE void row(Index tile) const {
    Index const at = tiles.row_of(tile);
    Terms const terms{from_element(tokens, at / top_k * tiles.columns),
                      chosen.of(choices[at], tiles.columns)};
    Range const columns = tiles.columns_of(tile);
    float sum = 0;
    SHARDLIB_NO_UNROLL
    for (Index i = columns.begin; i < columns.end; i += block_size) {
      fetch_ahead<Pack>(terms.choice, i);
      sum = ieee::add(sum, sum_block<Pack>(terms, i, block_length(i, columns.end)));
    }
    once<Pack>([&] { products[tile] = sum; });
  }

  struct Terms {
    FloatArray token;
    FloatArray choice;

    template <class Pack>
    [[nodiscard]] SHARDLIB_INLINE Pack term(Index i) const {
      return Pack::load(token, i) * Pack::load(choice, i);
    }
  };
};

/// Adds each choice's products, in order, into the gradient of its weight.
struct AddChoiceProducts {
  ExpertChoice const* choices;
  Index tiles_per_row;
  float const* products;
  float* weight_gradient;

  SHARDLIB_HOST_DEVICE void operator()(Index at) const {
    float sum = 0;
    for (Index tile = 0; tile < tiles_per_row; ++tile)
      sum = ieee::add(sum, products[at * tiles_per_row + tile]);
    weight_gradient[choices[at].given] = sum;
  }
};

}  // namespace shardlib::detail
