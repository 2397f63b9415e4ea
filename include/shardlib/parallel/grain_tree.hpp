#pragma once

#include <shardlib/core/callback.hpp>
#include <shardlib/parallel/grains.hpp>

#include <algorithm>
#include <array>

// Note [The tree of grains]
// The sum of a run of grains is that of its first half, which takes the odd one, plus that of its
// second half. A rank adds up the largest subtrees that it holds whole, and only those travel.
// Halving makes that one subtree a rank at every degree that is a power of two and divides the
// grains.

namespace shardlib::detail {

inline std::array<Range, 2> halves_of(Range node) {
  Index const middle = node.end - node.size() / 2;
  return {Range{node.begin, middle}, Range{middle, node.end}};
}

/// Adds `node` to a sum. `term_of` gives the array that holds a subtree's sum, or null to descend.
inline void add_subtree(TreeSum& sum, Range node, Callback<float const*(Range)> term_of) {
  if (float const* const term = term_of(node)) return sum.push(term);
  for (Range const half : halves_of(node)) add_subtree(sum, half, term_of);
  sum.add_last_two();
}

/// The subtrees that travel, in the order of their grains.
class TravellingSubtrees {
 public:
  struct Subtree {
    Range grains;
    int rank;
    /// Its number among its rank's. Each round carries one subtree from every rank that has one.
    int round;
  };

  TravellingSubtrees(int grains, int ranks) {
    for (int rank = 0; rank < ranks; ++rank)
      find({0, grains}, even_share(grains, rank, ranks), rank);
  }

  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] int rounds() const { return rounds_; }
  [[nodiscard]] Subtree const* begin() const { return subtrees_.data(); }
  [[nodiscard]] Subtree const* end() const { return subtrees_.data() + size_; }
  [[nodiscard]] bool has(Range node) const {
    return std::ranges::find(*this, node, &Subtree::grains) != end();
  }

 private:
  void find(Range node, Range held, int rank) {
    if (node.end <= held.begin || node.begin >= held.end) return;
    if (node.begin < held.begin || node.end > held.end) {
      for (Range const half : halves_of(node)) find(half, held, rank);
      return;
    }
    int const round = node.begin == held.begin ? 0 : subtrees_[size_ - 1].round + 1;
    subtrees_[size_++] = {node, rank, round};
    rounds_ = std::max(rounds_, round + 1);
  }

  std::array<Subtree, HeldGrains::most> subtrees_{};
  int size_ = 0;
  int rounds_ = 0;
};

}  // namespace shardlib::detail
