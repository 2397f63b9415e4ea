#pragma once

#include <shardlib/core/box_geometry.hpp>

#include <optional>
#include <span>
#include <utility>
#include <vector>

namespace shardlib::detail {

/// Finds the boxes of a list that meet another box, without trying them all.
class BoxIndex {
 public:
  /// @pre All have the same number of dimensions.
  explicit BoxIndex(std::vector<Box> boxes);

  /// The positions in the list, in rising order, of the boxes that share an element with `box`.
  [[nodiscard]] std::vector<std::size_t> meeting(Box const& box) const;

  /// The positions of two boxes that share an element, if any do.
  [[nodiscard]] std::optional<std::pair<std::size_t, std::size_t>> find_overlap() const;

 private:
  struct Entry {
    Index begin;
    /// The farthest end of this box and all before it.
    Index reach;
    std::size_t position;
  };

  /// A search along the dimension with the most cuts tries the fewest boxes.
  static int most_cut(std::span<Box const> boxes);

  [[nodiscard]] Range extent(Box const& box) const {
    return box.sizes.ndim() == 0 ? Range{0, 1} : extent_of(box, dim_);
  }

  std::vector<Box> boxes_;
  int dim_;
  std::vector<Entry> entries_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/core/box_index.ipp>
#endif
