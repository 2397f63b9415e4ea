#pragma once

#include <shardlib/core/uncached.hpp>
#include <shardlib/kernels/expert_choices.hpp>

#include <type_traits>

// The kernels that move rows between tokens and their experts.

namespace shardlib::detail {

/// A block of elements in several SIMD registers. A kernel then finds its rows, and branches on
/// their dtypes, once for all of them.
template <class Lanes>
struct BlockLanes {
  static constexpr int width = block_size;
  static constexpr int count = width / Lanes::width;
  struct Vector {
    typename Lanes::Vector part[count];
  };

  SHARDLIB_INLINE static void broadcast(Vector& a, float value) {
    SHARDLIB_UNROLL
    for (int i = 0; i < count; ++i) Lanes::broadcast(a.part[i], value);
  }
  SHARDLIB_INLINE static void add(Vector& a, Vector const& b) {
    SHARDLIB_UNROLL
    for (int i = 0; i < count; ++i) Lanes::add(a.part[i], b.part[i]);
  }
  SHARDLIB_INLINE static void multiply(Vector& a, Vector const& b) {
    SHARDLIB_UNROLL
    for (int i = 0; i < count; ++i) Lanes::multiply(a.part[i], b.part[i]);
  }
  template <class T>
  SHARDLIB_INLINE static void load(Vector& a, T const* from) {
    SHARDLIB_UNROLL
    for (Index i = 0; i < count; ++i) Lanes::load(a.part[i], from + i * Lanes::width);
  }
  template <class T>
  SHARDLIB_INLINE static void store(T* to, Vector const& a) {
    SHARDLIB_UNROLL
    for (Index i = 0; i < count; ++i) Lanes::store(to + i * Lanes::width, a.part[i]);
  }
};

/// The pack of a whole block where registers are wide enough to hold one, and otherwise `Narrow`.
template <class Narrow>
struct WidestPack {
  using Type = Narrow;
};
template <class Lanes>
  requires(Lanes::width >= 8 && !std::is_same_v<Pack<Lanes>, GpuPack>)
struct WidestPack<Pack<Lanes>> {
  using Type = Pack<BlockLanes<Lanes>>;
};

/// A CPU's own prefetching is slow to find each row, and an expert's next row follows this one.
template <class Pack>
SHARDLIB_INLINE void fetch_ahead([[maybe_unused]] FloatArray block) {
#ifndef __CUDA_ARCH__
  if constexpr (Pack::width == block_size) {
    constexpr std::size_t lead = 4096;  // chosen by bench/experts.cpp
    for (std::size_t at = 0; at < bytes_of(block_size, block.dtype); at += uncached_line_bytes)
      __builtin_prefetch(static_cast<char const*>(block.data) + lead + at);
  }
#endif
}

SHARDLIB_INLINE void copy_block_uncached(FloatArray to, void const* from) {
  for (std::size_t at = 0; at < bytes_of(block_size, to.dtype); at += uncached_line_bytes)
    copy_line_uncached(static_cast<char*>(to.data) + at, static_cast<char const*>(from) + at);
}

template <class Pack>
SHARDLIB_INLINE void put_pack(Pack const& values, FloatArray to, bool is_uncached) {
  if constexpr (Pack::width == block_size) {
    if (is_uncached) {
      RowBlock block;
      values.store(FloatArray{block.values, to.dtype}, 0);
      return copy_block_uncached(to, block.values);
    }
  }
  values.store(to, 0);
}

/// `put_pack` for values that are just as they were loaded, whose bytes may then need no rounding.
template <class Pack>
SHARDLIB_INLINE void put_loaded(Pack const& values, FloatArray from, FloatArray to,
                                bool is_uncached) {
  if (Pack::width == block_size && is_uncached && from.dtype == to.dtype)
    return copy_block_uncached(to, from.data);
  put_pack(values, to, is_uncached);
}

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

/// Applies a formula's `apply<Pack>(token, column)` to a tile of one token.
template <class Formula>
struct InToken {
  Formula formula;
  Index token;

  template <class Pack>
  SHARDLIB_INLINE void apply(Index i) const {
    formula.template apply<Pack>(token, i);
  }
};

template <class Pack, class Formula>
SHARDLIB_INLINE void apply_to_token(Index tile, Formula const& formula) {
  using Widest = typename WidestPack<Pack>::Type;
  Range const columns = formula.tiles.columns_of(tile);
  InToken<Formula> in_token{formula, formula.tiles.row_of(tile)};
  DType& of_tokens = in_token.formula.tokens.dtype;
  DType& of_experts = in_token.formula.chosen.array.dtype;
  if constexpr (Widest::width == block_size) {
    // In bf16 a CPU cannot branch on dtypes and keep up with memory, so this copy of the loop
    // has them as constants.
    if (of_tokens == DType::bfloat16 && of_experts == DType::bfloat16) {
      of_tokens = of_experts = DType::bfloat16;
      return apply_to<Widest>(columns, in_token);
    }
  }
  apply_to<Widest>(columns, in_token);
}

/// Writes each token, times a weight, to the row of each of its choices.
struct SpreadTokens : TokenRows {
  template <class Pack>
  SHARDLIB_INLINE void row(Index tile) const {
    apply_to_token<Pack>(tile, *this);
  }

  template <class Pack>
  SHARDLIB_INLINE void apply(Index token, Index i) const {
    FloatArray const from = from_element(tokens, token * tiles.columns + i);
    fetch_ahead<Pack>(from);
    Pack const values = Pack::load(from, 0);
    for (Index at = token * top_k; at < (token + 1) * top_k; ++at) {
      FloatArray const to = from_element(chosen.of(choices[at], tiles.columns), i);
      if (weights == nullptr) {
        put_loaded(values, from, to, is_uncached);
      } else {
        put_pack(values * weights[choices[at].given], to, is_uncached);
      }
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
    apply_to_token<Pack>(tile, *this);
  }

  template <class Pack>
  SHARDLIB_INLINE void apply(Index token, Index i) const {
    Pack sum{0};
    for (Index at = token * top_k; at < (token + 1) * top_k; ++at) {
      ExpertChoice const choice = choices[at];
      FloatArray const from = from_element(chosen.of(choice, tiles.columns), i);
      fetch_ahead<Pack>(from);
      Pack const values = Pack::load(from, 0);
      if (kept != nullptr) {
        FloatArray const to = from_element({kept, from.dtype}, choice.sorted * tiles.columns + i);
        put_loaded(values, from, to, is_uncached);
      }
      sum = sum + values * (weights == nullptr ? 1 : weights[choice.given]);
    }
    FloatArray const to = from_element(tokens, token * tiles.columns + i);
    if (accumulates) sum = Pack::load(to, 0) + sum;
    put_pack(sum, to, is_uncached && !accumulates);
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
    Index i = columns.begin;
    if constexpr (Pack::width >= 8) {
      SHARDLIB_NO_UNROLL
      for (; i + block_size <= columns.end; i += block_size)
        sum = ieee::add(sum, sum_block<Pack>(terms, i));
    }
    SHARDLIB_NO_UNROLL
    for (; i < columns.end; i += block_size)
      sum = ieee::add(sum, sum_short_block(terms, i, block_length(i, columns.end)));
    products[tile] = sum;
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
