#pragma once

#include <shardlib/fsdp/plan.hpp>

#include <optional>
#include <utility>
#include <vector>

namespace shardlib::detail {

/// The order in which one kind of pass reaches the units, for prefetching. It starts as a guess,
/// and the first pass corrects it. The root, unit 0, comes before all.
class VisitOrder {
 public:
  VisitOrder(ShardingPlan const& plan, Pass pass)
      : order_{plan.order_of(pass)}, position_of_(plan.units.size()) {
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

/// Decides which unit to start gathering, and when. It only keeps the books: each call returns the
/// unit, if any, that the caller should now prefetch.
class Prefetcher {
 public:
  /// `plan` and `options` must outlive this.
  Prefetcher(ShardingPlan const& plan, ShardingOptions const& options)
      : plan_{plan},
        options_{options},
        forward_{plan, Pass::forward},
        backward_{plan, Pass::backward},
        waits_for_release_(plan.units.size()) {}

  /// A pass has moved on to this unit.
  [[nodiscard]] std::optional<std::size_t> on_acquire(std::size_t unit, Pass pass) {
    if (pass == Pass::forward) {
      forward_.visit(unit);
      return options_.forward_prefetch ? forward_.after(unit) : std::nullopt;
    }
    backward_.visit(unit);
    if (options_.backward_prefetch == BackwardPrefetch::before) return backward_.after(unit);
    // By the time that a unit around others is released, its successor has been and gone.
    waits_for_release_[unit] =
        options_.backward_prefetch == BackwardPrefetch::after && plan_.children[unit].empty();
    return std::nullopt;
  }

  /// The unit's last hold has ended. One that has not had its backward was only recomputed, and is
  /// about to be acquired again.
  [[nodiscard]] std::optional<std::size_t> on_release(std::size_t unit, bool had_backward) {
    bool const is_due = waits_for_release_[unit] && had_backward;
    cancel(unit);
    return is_due ? backward_.after(unit) : std::nullopt;
  }

  /// The unit's release will start no gather.
  void cancel(std::size_t unit) { waits_for_release_[unit] = false; }

 private:
  ShardingPlan const& plan_;
  ShardingOptions const& options_;
  VisitOrder forward_;
  VisitOrder backward_;
  /// By unit, for `BackwardPrefetch::after`.
  std::vector<bool> waits_for_release_;
};

}  // namespace shardlib::detail
