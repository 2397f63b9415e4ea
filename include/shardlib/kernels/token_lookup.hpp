#pragma once

#include <shardlib/kernels/scale.hpp>
#include <shardlib/kernels/tokens.hpp>

#include <cstdint>

namespace shardlib::detail {

/// Writes each token's row of the table, or zeros if another rank has it, or NaNs if none does.
struct LookUpTokens {
  HeldIds vocabulary;
  TokenIds ids;
  Tiles tiles;
  FloatArray table;
  FloatArray output;

  [[nodiscard]] SHARDLIB_INLINE bool is_aligned() const {
    return are_rows_aligned(table, tiles.columns) && are_rows_aligned(output, tiles.columns);
  }

  template <class Pack>
  SHARDLIB_INLINE void row(Index tile) const {
    Index const token = tiles.row_of(tile);
    Index const id = ids[token];
    FloatArray const to = from_element(output, token * tiles.columns);
    if (!vocabulary.holds(id)) {
      return apply_to<Pack>(tiles.columns_of(tile),
                            FillRow{to, vocabulary.has(id) ? 0 : not_a_number()});
    }
    FloatArray const from = from_element(table, (id - vocabulary.held.begin) * tiles.columns);
    apply_to<Pack>(tiles.columns_of(tile), Convert{from, to});
  }
};

/// The tokens that have one id form a chain, in their order. One thread sums a column of it, so
/// there are no atomics, and the bits repeat. Tokens count from 1 here, and 0 is none.
struct TokenChains {
  std::int32_t* first_of_row;
  std::int32_t* next_of_token;
};

/// Every thread reads all ids, and links those of its own rows. `first_of_row` starts as zeros.
struct LinkTokens {
  HeldIds vocabulary;
  TokenIds ids;
  Index tokens;
  Index padding_id;
  /// A power of two.
  Index threads;
  TokenChains chains;
  /// It gets a NaN for an id outside the vocabulary.
  FloatArray table_gradient;

  SHARDLIB_HOST_DEVICE void operator()(Index thread) const {
    for (Index token = tokens - 1; token >= 0; --token) {
      Index const id = ids[token];
      if (thread == 0 && !vocabulary.has(id)) ScalarPack{not_a_number()}.store(table_gradient, 0);
      if (!vocabulary.holds(id) || (id & (threads - 1)) != thread || id == padding_id) continue;
      std::int32_t& first = chains.first_of_row[id - vocabulary.held.begin];
      chains.next_of_token[token] = first;
      first = static_cast<std::int32_t>(token + 1);
    }
  }
};

/// Adds the gradients of each chain to its row of the table's, in fp32.
struct AddTokenGradients {
  HeldIds vocabulary;
  TokenIds ids;
  Tiles tiles;
  TokenChains chains;
  FloatArray gradient;
  FloatArray table_gradient;

  [[nodiscard]] SHARDLIB_INLINE bool is_aligned() const {
    return are_rows_aligned(gradient, tiles.columns) &&
           are_rows_aligned(table_gradient, tiles.columns);
  }

  template <class Pack>
  SHARDLIB_INLINE void row(Index tile) const {
    Index const token = tiles.row_of(tile);
    if (!vocabulary.holds(ids[token])) return;
    Index const own = ids[token] - vocabulary.held.begin;
    if (chains.first_of_row[own] != token + 1) return;
    apply_to<Pack>(tiles.columns_of(tile),
                   Chain{gradient, tiles.columns, token + 1, chains.next_of_token,
                         from_element(table_gradient, own * tiles.columns)});
  }

  struct Chain {
    FloatArray rows;
    Index width;
    Index first;
    std::int32_t const* next;
    FloatArray total;

    [[nodiscard]] SHARDLIB_INLINE bool is_16_bit() const {
      return rows.is_16_bit() && total.is_16_bit();
    }

    template <class Pack>
    SHARDLIB_INLINE void apply(Index i) const {
      Pack sum = Pack::load(total, i);
      for (Index at = first; at != 0; at = next[at - 1])
        sum = sum + Pack::load(rows, (at - 1) * width + i);
      sum.store(total, i);
    }
  };
};

}  // namespace shardlib::detail
