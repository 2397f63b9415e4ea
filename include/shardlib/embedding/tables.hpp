#pragma once

#include <shardlib/core/dtype.hpp>
#include <shardlib/core/shape.hpp>
#include <shardlib/kernels/row_update.hpp>
#include <shardlib/tensor/init.hpp>

#include <array>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

namespace shardlib {

/// How the rows of a bag become its output. An empty bag pools to zeros.
enum class Pooling : std::uint8_t {
  sum,
  /// Divides by the length of the whole bag.
  mean,
  /// Nothing is pooled, and the output has a row for each id.
  none,
};

/// How a table is cut, and over which ranks.
enum class TableSharding : std::uint8_t {
  /// Whole, on every rank.
  data_parallel,
  /// Whole, on one rank.
  table_wise,
  /// Blocks of rows, on all ranks.
  row_wise,
  /// Blocks of columns, on any ranks.
  column_wise,
  /// Blocks of rows, on the ranks of one host.
  table_row_wise,
  /// Blocks of columns, on the ranks of one host.
  table_column_wise,
  /// Blocks of columns, each of which is cut into blocks of rows on the ranks of one host.
  grid,
};

/// Where the rows of a table live, with their optimizer state. Any home but `memory` has a cache of
/// rows in front, which changes no result.
enum class TableHome : std::uint8_t {
  /// The placement's own memory.
  memory,
  /// Pinned host memory, behind a GPU.
  host,
  /// A file in `TableOptions::folder`, behind a CPU rank.
  file,
};

namespace detail {

/// The shardings and the homes in their order, as a plan's file spells them.
/// @{
inline constexpr std::array<std::string_view, 7> table_sharding_names{
    "data_parallel",  "table_wise",        "row_wise", "column_wise",
    "table_row_wise", "table_column_wise", "grid"};
inline constexpr std::array<std::string_view, 3> table_home_names{"memory", "host", "file"};
/// @}

}  // namespace detail

/// The enumerator's name.
constexpr std::string_view to_string(TableSharding sharding) {
  return detail::table_sharding_names.at(static_cast<std::size_t>(sharding));
}

/// The enumerator's name.
constexpr std::string_view to_string(TableHome home) {
  return detail::table_home_names.at(static_cast<std::size_t>(home));
}

/// The fp32 numbers that a table's optimizer keeps.
struct StateSize {
  int per_element = 0;  ///< For each weight: 2 under Adam, say.
  int per_row = 0;      ///< For each row of a block.

  /// The state that a `RowRule` keeps.
  template <class Rule>
  static StateSize of() {
    return {static_cast<int>(Rule::element_state.size()), detail::HasRowState<Rule> ? 1 : 0};
  }
};

/// What the planner is told of a table.
struct TableConstraints {
  /// The shardings that the planner may choose. If it is empty, it may choose any but
  /// `table_column_wise` and `grid`.
  std::vector<TableSharding> shardings{};
  /// The mean length of a bag: one number for all features, or one for each.
  std::vector<double> ids_per_bag{1};
  /// The least width of a block of columns.
  Index min_partition = 128;
  /// Whether ids will come with weights.
  bool is_weighted = false;
  /// The state of the table's optimizer. By default it is row-wise Adagrad's.
  StateSize optimizer{.per_row = 1};
  /// The bags in one rank's micro-batch: one number for all features, or one for each. If it is
  /// empty, each has the planner's `micro_batch`.
  std::vector<Index> batch_sizes{};
  /// The homes that the planner may choose, which by default is any. It leaves `memory` only if it
  /// must.
  std::vector<TableHome> homes{};
  /// The rows that each block caches, if the table gets another home than `memory`. By default a
  /// tenth of the block, as far as that fits.
  std::optional<Index> cache_rows{};
};

/// The declaration of one embedding table. It has no storage.
struct Table {
  std::string name;  ///< Unique, and not empty. It is the table's key in a checkpoint.
  Index rows;        ///< At least 1. Ids run from 0 to `rows - 1`.
  Index width;       ///< Elements in a row, from 1 to `Tables::max_width`.
  /// float32, bfloat16 or float16.
  DType dtype = DType::float32;
  Pooling pooling = Pooling::sum;  ///< It applies to all its features.
  /// The keys that look it up. By default, its name.
  std::vector<std::string> features{};
  /// Its first values. By default they are uniform within the square root of 1 / rows.
  std::optional<std::variant<init::Uniform, init::Normal>> init{};
  TableConstraints constraints{};  ///< A plan that is written by hand need not meet them.
  /// Whether it takes any 64-bit id. `rows` is then the most ids that it holds.
  bool open_ids = false;
};

/// Embedding tables and their features. It has no storage.
/// No call communicates, so declare the same tables on every rank. Spans last until the next `add`.
class Tables {
 public:
  /// The greatest width of a table, which lets a row's bytes fit in 32 bits.
  static constexpr Index max_width = Index{1} << 24;

  /// A key of a lookup. Several may share one table.
  struct Feature {
    std::string name;   ///< Unique over all tables.
    std::size_t table;  ///< An index into `all()`.
  };

  Tables() = default;
  /// Adds each, in order.
  Tables(std::initializer_list<Table> tables);

  /// Checks a table and appends it. If it is refused, nothing changes.
  /// @throws UsageError for a name or feature that is taken, or a bad dtype or constraint.
  /// @throws ShapeError for a bad size.
  void add(Table table);

  /// The tables in the order in which they were added, with the default features filled in.
  [[nodiscard]] std::span<Table const> all() const { return tables_; }
  /// The features, table by table. A lookup's output has them in this order.
  [[nodiscard]] std::span<Feature const> features() const { return features_; }

  /// The table's index in `all()`, if there is one of that name.
  [[nodiscard]] std::optional<std::size_t> find_table(std::string_view name) const {
    return find(table_ids_, name);
  }
  /// The feature's index in `features()`, if there is one of that name.
  [[nodiscard]] std::optional<std::size_t> find_feature(std::string_view name) const {
    return find(feature_ids_, name);
  }

 private:
  using Ids = std::map<std::string, std::size_t, std::less<>>;

  static std::optional<std::size_t> find(Ids const& ids, std::string_view name);
  void check(Table const& table) const;

  std::vector<Table> tables_;
  std::vector<Feature> features_;
  Ids table_ids_;
  Ids feature_ids_;
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/embedding/tables.ipp>
#endif
