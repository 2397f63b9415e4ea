#pragma once

#include <shardlib/core/box_index.hpp>

#include <algorithm>
#include <set>
#include <tuple>

namespace shardlib::detail {

SHARDLIB_BODY BoxIndex::BoxIndex(std::vector<Box> boxes)
    : boxes_{std::move(boxes)}, dim_{most_cut(boxes_)} {
  for (std::size_t i = 0; i < boxes_.size(); ++i) {
    if (boxes_[i].numel() > 0) entries_.push_back({extent(boxes_[i]).begin, 0, i});
  }
  std::ranges::sort(entries_, {}, [](Entry const& e) { return std::pair{e.begin, e.position}; });
  Index reach = 0;
  for (Entry& entry : entries_) {
    entry.reach = reach = std::max(reach, extent(boxes_[entry.position]).end);
  }
}

SHARDLIB_BODY std::vector<std::size_t> BoxIndex::meeting(Box const& box) const {
  std::vector<std::size_t> found;
  Range const wanted = extent(box);
  auto entry = std::ranges::upper_bound(entries_, wanted.begin, {}, &Entry::reach);
  for (; entry != entries_.end() && entry->begin < wanted.end; ++entry) {
    if (intersection(box, boxes_[entry->position]).numel() > 0) found.push_back(entry->position);
  }
  std::ranges::sort(found);
  return found;
}

SHARDLIB_BODY std::optional<std::pair<std::size_t, std::size_t>> BoxIndex::find_overlap() const {
  for (std::size_t i = 0; i < boxes_.size(); ++i) {
    for (std::size_t const other : meeting(boxes_[i])) {
      if (other != i) return std::pair{i, other};
    }
  }
  return std::nullopt;
}

SHARDLIB_BODY int BoxIndex::most_cut(std::span<Box const> boxes) {
  int best = 0;
  std::size_t most = 0;
  for (int dim = 0; !boxes.empty() && dim < boxes[0].sizes.ndim(); ++dim) {
    std::set<Index> cuts;
    for (Box const& box : boxes) cuts.insert(box.offsets[dim]);
    if (cuts.size() > most) std::tie(best, most) = std::pair{dim, cuts.size()};
  }
  return best;
}

}  // namespace shardlib::detail
