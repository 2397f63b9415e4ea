#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <utility>
#include <vector>

namespace shardlib::detail {

/// The order in which one kind of pass reaches the units, for prefetching. It starts as a guess,
/// and the first pass corrects it. The root, unit 0, comes before all.
class VisitOrder {
 public:
  /// `guess` has each unit but the root.
  explicit VisitOrder(std::vector<std::size_t> guess)
      : order_{std::move(guess)}, place_of_(order_.size() + 1) {
    order_.insert(order_.begin(), 0);
    for (std::size_t place = 0; place < order_.size(); ++place) place_of_[order_[place]] = place;
  }

  void visit(std::size_t unit) {
    if (place_of_[unit] < known_) return;
    for (std::size_t place = place_of_[unit]; place > known_; --place) {
      order_[place] = order_[place - 1];
      place_of_[order_[place]] = place;
    }
    order_[known_] = unit;
    place_of_[unit] = known_++;
  }

  [[nodiscard]] std::optional<std::size_t> after(std::size_t unit) const {
    std::size_t const next = place_of_[unit] + 1;
    return next < order_.size() ? std::optional{order_[next]} : std::nullopt;
  }

 private:
  std::vector<std::size_t> order_;
  std::vector<std::size_t> place_of_;
  /// How many places have been seen, and not guessed.
  std::size_t known_ = 1;
};

}  // namespace shardlib::detail
