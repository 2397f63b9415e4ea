#pragma once

#include <shardlib/core/box_geometry.hpp>

#include <algorithm>
#include <optional>
#include <set>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

namespace shardlib::detail {

/// Finds the boxes of a list that meet another box, without trying them all.
class BoxIndex {
 public:
  /// @pre All have the same number of dimensions.
  explicit BoxIndex(std::vector<Box> boxes) : boxes_{std::move(boxes)}, dim_{most_cut(boxes_)} {
    for (std::size_t i = 0; i < boxes_.size(); ++i) {
      if (boxes_[i].numel() > 0) entries_.push_back({extent(boxes_[i]).begin, 0, i});
    }
    std::ranges::sort(entries_, {}, [](Entry const& e) { return std::pair{e.begin, e.position}; });
    Index reach = 0;
    for (Entry& entry : entries_) {
      entry.reach = reach = std::max(reach, extent(boxes_[entry.position]).end);
    }
  }

  /// The positions in the list, in rising order, of the boxes that share an element with `box`.
  [[nodiscard]] std::vector<std::size_t> meeting(Box const& box) const {
    std::vector<std::size_t> found;
    Range const wanted = extent(box);
    auto entry = std::ranges::upper_bound(entries_, wanted.begin, {}, &Entry::reach);
    for (; entry != entries_.end() && entry->begin < wanted.end; ++entry) {
      if (intersection(box, boxes_[entry->position]).numel() > 0) found.push_back(entry->position);
    }
    std::ranges::sort(found);
    return found;
  }

  /// The positions of two boxes that share an element, if any do.
  [[nodiscard]] std::optional<std::pair<std::size_t, std::size_t>> find_overlap() const {
    for (std::size_t i = 0; i < boxes_.size(); ++i) {
      for (std::size_t const other : meeting(boxes_[i])) {
        if (other != i) return std::pair{i, other};
      }
    }
    return std::nullopt;
  }

 private:
  struct Entry {
    Index begin;
    /// The farthest end of this box and all before it.
    Index reach;
    std::size_t position;
  };

  /// A search along the dimension with the most cuts tries the fewest boxes.
  static int most_cut(std::span<Box const> boxes) {
    int best = 0;
    std::size_t most = 0;
    for (int dim = 0; !boxes.empty() && dim < boxes[0].sizes.ndim(); ++dim) {
      std::set<Index> cuts;
      for (Box const& box : boxes) cuts.insert(box.offsets[dim]);
      if (cuts.size() > most) std::tie(best, most) = std::pair{dim, cuts.size()};
    }
    return best;
  }

  [[nodiscard]] Range extent(Box const& box) const {
    return box.sizes.ndim() == 0 ? Range{0, 1} : extent_of(box, dim_);
  }

  std::vector<Box> boxes_;
  int dim_;
  std::vector<Entry> entries_;
};

}  // namespace shardlib::detail
