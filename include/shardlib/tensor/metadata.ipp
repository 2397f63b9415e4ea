#pragma once

#include <shardlib/core/box_geometry.hpp>
#include <shardlib/tensor/metadata.hpp>

#include <algorithm>
#include <set>

namespace shardlib {

namespace detail {

/// A grid of who holds what, over the two dimensions with the most cuts.
class LayoutDrawing {
 public:
  explicit LayoutDrawing(TensorMetadata const& tensor) : tensor_{&tensor} {
    std::vector<std::pair<std::ptrdiff_t, int>> by_cuts;
    for (int dim = 0; dim < tensor.shape.ndim(); ++dim) {
      by_cuts.emplace_back(-std::ssize(bands_of(dim)), dim);
    }
    std::ranges::sort(by_cuts);
    if (by_cuts.size() == 1) columns_ = 0;
    if (by_cuts.size() < 2) return;
    rows_ = std::min(by_cuts[0].second, by_cuts[1].second);
    columns_ = std::max(by_cuts[0].second, by_cuts[1].second);
  }

  [[nodiscard]] std::string text() const {
    std::vector<Range> rows = bands_of(rows_);
    std::vector<Range> columns = bands_of(columns_);
    std::string note;
    if (tensor_->shape.ndim() > 2)
      note += concat("dimension ", rows_, " down, ", columns_, " across\n");
    if (rows.size() > max_rows) note += concat(rows.size() - max_rows, " more rows of shards\n");
    if (columns.size() > max_columns) {
      note += concat(columns.size() - max_columns, " more columns of shards\n");
    }
    rows.resize(std::min(rows.size(), std::size_t{max_rows}));
    columns.resize(std::min(columns.size(), std::size_t{max_columns}));

    Table table{{""}};
    for (Range const column : columns) table[0].push_back(label(columns_, column));
    for (Range const row : rows) {
      table.push_back({label(rows_, row)});
      for (Range const column : columns) table.back().push_back(holders(row, column));
    }
    return framed(table) + note;
  }

 private:
  using Table = std::vector<std::vector<std::string>>;

  static constexpr int none = -1;
  static constexpr std::size_t max_rows = 16;
  static constexpr std::size_t max_columns = 8;
  static constexpr std::size_t max_holders = 8;

  static Range extent(Box const& box, int dim) {
    return dim == none ? Range{0, 1} : extent_of(box, dim);
  }

  static std::string label(int dim, Range band) {
    return dim == none ? "" : concat(band.begin, ':', band.end);
  }

  [[nodiscard]] std::vector<Range> bands_of(int dim) const {
    std::set<Index> ends;
    for (ShardMetadata const& shard : tensor_->shards) {
      if (shard.box.numel() > 0) ends.insert(extent(shard.box, dim).end);
    }
    std::vector<Range> bands;
    for (Index const end : ends) bands.push_back({bands.empty() ? 0 : bands.back().end, end});
    return bands;
  }

  [[nodiscard]] std::string holders(Range row, Range column) const {
    std::set<int> ranks;
    for (ShardMetadata const& shard : tensor_->shards) {
      if (shard.box.numel() > 0 && !clamp(extent(shard.box, rows_), row).empty() &&
          !clamp(extent(shard.box, columns_), column).empty()) {
        ranks.insert(shard.placement.rank.value_or(0));
      }
    }
    if (ranks.size() > max_holders) return concat(ranks.size(), " ranks");
    return (ranks.size() == 1 ? "rank " : "ranks ") + join(ranks, ",");
  }

  /// The first row and column are labels, outside the frame.
  static std::string framed(Table const& table) {
    std::vector<std::size_t> widths(table[0].size());
    for (auto const& line : table) {
      for (std::size_t i = 0; i < line.size(); ++i) widths[i] = std::max(widths[i], line[i].size());
    }
    std::string rule = std::string(widths[0] + 1, ' ') + '+';
    for (std::size_t i = 1; i < widths.size(); ++i) rule += std::string(widths[i] + 2, '-') + '+';
    std::string text;
    for (auto const& line : table) {
      std::string_view const wall = &line == table.data() ? "   " : " | ";
      text += concat(std::string(widths[0] - line[0].size(), ' '), line[0], wall);
      for (std::size_t i = 1; i < line.size(); ++i) {
        text += concat(line[i], std::string(widths[i] - line[i].size(), ' '), wall);
      }
      text.erase(text.find_last_not_of(' ') + 1);
      text += concat('\n', rule, '\n');
    }
    return text;
  }

  TensorMetadata const* tensor_;
  int rows_ = none;
  int columns_ = none;
};

}  // namespace detail

SHARDLIB_BODY std::string to_string(TensorMetadata const& tensor) {
  return detail::concat(detail::quote(tensor.name), ' ', tensor.dtype, ' ', tensor.shape, " in ",
                        tensor.memory, " memory", tensor.requires_grad ? ", requires grad\n" : "\n",
                        tensor.shape.numel() == 0 ? "" : detail::LayoutDrawing{tensor}.text());
}

}  // namespace shardlib
