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
      : order_{std::move(guess)}, position_of_(order_.size() + 1) {
    order_.insert(order_.begin(), 0);
    for (std::size_t position = 0; position < order_.size(); ++position)
      position_of_[order_[position]] = position;
  }

  /// Moves a unit that is seen for the first time to just behind those that have been seen.
  void visit(std::size_t unit) {
    if (position_of_[unit] < known_) return;
    for (std::size_t position = position_of_[unit]; position > known_; --position) {
      order_[position] = order_[position - 1];
      position_of_[order_[position]] = position;
    }
    order_[known_] = unit;
    position_of_[unit] = known_++;
  }

  [[nodiscard]] std::optional<std::size_t> after(std::size_t unit) const {
    std::size_t const next = position_of_[unit] + 1;
    return next < order_.size() ? std::optional{order_[next]} : std::nullopt;
  }

 private:
  std::vector<std::size_t> order_;
  std::vector<std::size_t> position_of_;
  /// How many positions have been seen, and not guessed.
  std::size_t known_ = 1;
};

}  // namespace shardlib::detail
