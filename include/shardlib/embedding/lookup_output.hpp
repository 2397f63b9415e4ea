#pragma once

#include <shardlib/core/view.hpp>
#include <shardlib/embedding/tables.hpp>

#include <string_view>
#include <vector>

namespace shardlib {

/// A matrix whose rows are `pitch` elements apart, in the placement's memory.
template <class T>
struct RowsView {
  T* data;      ///< Borrowed. From a lookup, it lasts as long as the `Embeddings` is valid.
  Index rows;   ///< May be zero.
  Index width;  ///< Elements in a row.
  Index pitch;  ///< At least `width`. Other features may lie between the rows.

  /// The row's first element. Unchecked.
  SHARDLIB_HOST_DEVICE T* operator[](Index row) const { return data + row * pitch; }
};

namespace detail {

/// Where each feature lies in a lookup's output. The pooled ones stand side by side in one matrix,
/// if their batch sizes are equal, and each other one follows in a matrix of its own.
struct OutputLayout {
  /// A feature's matrix, which starts `at` floats into the output.
  struct Matrix {
    Index at, rows, width, pitch;
  };

  std::vector<Matrix> features;
  Index samples = 0;
  Index pooled_width = 0;
  Index size = 0;          ///< The floats of the whole output.
  bool is_uneven = false;  ///< The pooled features differ in their batch sizes.
};

}  // namespace detail

/// A lookup's output, or its gradient. It borrows the lookup's memory, and is cheap to copy.
/// It is valid until that lookup next returns rows.
template <class T>
class Embeddings {
 public:
  /// A row for each sample, with the pooled features side by side in the order of
  /// `Tables::features`.
  /// @throws UsageError if they differ in their batch sizes.
  [[nodiscard]] TensorView<T> pooled() const {
    if (layout_->is_uneven) {
      throw UsageError(
          "the pooled features have unequal batch sizes, and so make no one matrix. Ask for each "
          "by its name.");
    }
    return {data_, {layout_->samples, layout_->pooled_width}};
  }

  /// A pooled feature has a row for each of its bags, and any other a row for each id.
  /// @throws UsageError if no table has that feature.
  RowsView<T> operator[](std::string_view feature) const {
    auto const index = tables_->find_feature(feature);
    if (!index)
      throw UsageError("there is no feature ", detail::quote(feature), ". Use one of the tables'.");
    auto const [at, rows, width, pitch] = layout_->features[*index];
    return {rows == 0 ? data_ : data_ + at, rows, width, pitch};
  }

 private:
  template <class>
  friend class Lookup;

  Embeddings(Tables const& tables, detail::OutputLayout const& layout, T* data)
      : tables_{&tables}, layout_{&layout}, data_{data} {}

  Tables const* tables_;
  detail::OutputLayout const* layout_;
  T* data_;
};

}  // namespace shardlib
