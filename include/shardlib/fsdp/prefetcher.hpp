#pragma once

#include <shardlib/fsdp/plan.hpp>
#include <shardlib/fsdp/visit_order.hpp>

#include <optional>
#include <vector>

namespace shardlib::detail {

/// Decides which unit to start gathering, and when. It only keeps the books: each call returns the
/// unit, if any, that the caller should now prefetch.
class Prefetcher {
 public:
  /// `plan` and `options` must outlive this.
  Prefetcher(ShardingPlan const& plan, ShardingOptions const& options)
      : plan_{plan},
        options_{options},
        forward_{plan.order_of(Pass::forward)},
        backward_{plan.order_of(Pass::backward)},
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
