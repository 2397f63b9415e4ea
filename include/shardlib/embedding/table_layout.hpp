#pragma once

#include <shardlib/core/box.hpp>
#include <shardlib/core/hash.hpp>
#include <shardlib/device/segment_sort.hpp>
#include <shardlib/embedding/plan.hpp>

#include <vector>

namespace shardlib::detail {

/// The most that the map of an open table takes for each of a block's `stored_rows()`.
inline constexpr Index id_map_bytes_per_row = 46;

/// One map must decide for all of an open table's row, and numbers a block's rows in 32 bits.
/// @{
constexpr bool suits_open_ids(TableSharding sharding) {
  return sharding == TableSharding::table_wise || sharding == TableSharding::row_wise ||
         sharding == TableSharding::table_row_wise;
}
inline constexpr Index most_open_rows = Index{1} << 29;
/// @}

/// Which block of a table's rows has each id. Sorting ids by their keys sorts them by block.
struct RowCut {
  Index rows;
  Index block_rows;
  Index blocks;
  bool is_open;

  [[nodiscard]] SHARDLIB_INLINE bool has(Index id) const {
    return is_open || static_cast<std::uint64_t>(id) < static_cast<std::uint64_t>(rows);
  }

  /// No two ids have the same key.
  [[nodiscard]] SHARDLIB_INLINE std::uint64_t sort_key(Index id) const {
    return is_open ? mix(0, static_cast<std::uint64_t>(id)) : static_cast<std::uint64_t>(id);
  }
  [[nodiscard]] SHARDLIB_INLINE std::uint8_t sort_bits() const {
    return is_open ? std::uint8_t{64} : key_bits(rows - 1);
  }

  [[nodiscard]] SHARDLIB_INLINE Index block_of_key(std::uint64_t key) const {
    return is_open ? static_cast<Index>((key >> 32) * static_cast<std::uint64_t>(blocks) >> 32)
                   : static_cast<Index>(key) / block_rows;
  }
  [[nodiscard]] SHARDLIB_INLINE Index block_of(Index id) const {
    return block_of_key(sort_key(id));
  }

  /// What a block's requests count their ids from.
  [[nodiscard]] Index first_id(Index block) const { return is_open ? 0 : block * block_rows; }
};

/// One table under a plan. Its blocks are numbered down each block of columns in turn, and none is
/// empty.
struct TableLayout {
  Index rows;
  Index width;
  bool is_replicated;
  /// The sizes of every block but the last, which may be smaller.
  Index block_rows;
  Index block_width;
  /// The rank of each block, or of each replica.
  std::vector<int> ranks;
  bool is_open = false;
  TableHome home = TableHome::memory;
  Index cache_rows = 0;

  [[nodiscard]] std::size_t row_blocks() const {
    return static_cast<std::size_t>(ceil_div(rows, block_rows));
  }
  [[nodiscard]] std::size_t column_blocks() const {
    return static_cast<std::size_t>(ceil_div(width, block_width));
  }
  [[nodiscard]] RowCut row_cut() const {
    return {rows, block_rows, static_cast<Index>(row_blocks()), is_open};
  }
  [[nodiscard]] std::size_t row_block_of(std::size_t block) const { return block % row_blocks(); }
  [[nodiscard]] std::size_t column_block_of(std::size_t block) const {
    return is_replicated ? 0 : block / row_blocks();
  }
  /// The ranks of the blocks that have the same rows as this one, from left to right. It is empty
  /// if the block has whole rows.
  [[nodiscard]] std::vector<int> ranks_across(std::size_t block) const;

  [[nodiscard]] Range rows_of(std::size_t row_block) const {
    return chunk(rows, block_rows, static_cast<Index>(row_block));
  }
  [[nodiscard]] Range columns(std::size_t column_block) const {
    return chunk(width, block_width, static_cast<Index>(column_block));
  }

  [[nodiscard]] Box box(std::size_t block) const;

  /// The most ids that a block of an open table holds. Hashes are uneven, so it is more than its
  /// share of `rows`.
  [[nodiscard]] Index most_ids() const;
  /// The rows in the memory of such a block.
  [[nodiscard]] Index stored_rows() const;

  // These two make it a `ShardingSpec`.
  [[nodiscard]] std::vector<Box> boxes(Shape const& /*shape*/, int rank, int /*ranks*/) const;
  [[nodiscard]] bool is_primary(int rank) const { return !is_replicated || rank == 0; }
};

/// @throws UsageError if the plan's ranks do not suit its sharding, or its cache its home.
TableLayout layout_of(Table const& table, TablePlan const& plan, int rank_count);

/// The way of one feature's requests to one block of its table.
struct Route {
  std::size_t feature;
  TableLayout const* layout;
  std::size_t block;  ///< An index into the layout's `ranks`.
  std::size_t held;   ///< The block's index among those of its rank. It is right only on that rank.
};

/// A table's init op, uniform or normal. One type for both halves the number of kernels.
struct TableInit {
  bool is_normal;
  init::Uniform uniform;
  init::Normal normal;

  static TableInit of(Table const& table);

  SHARDLIB_HOST_DEVICE double operator()(RandomKey key, Index i) const {
    return is_normal ? normal(key, i) : uniform(key, i);
  }

  /// The same distribution, from a random word.
  [[nodiscard]] SHARDLIB_INLINE double from(std::uint64_t word) const {
    return is_normal ? normal.mean + normal.stddev * normal_from(word)
                     : uniform.low + (uniform.high - uniform.low) * uniform_from(word);
  }
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/embedding/table_layout.ipp>
#endif
