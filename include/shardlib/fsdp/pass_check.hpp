#pragma once

#include <shardlib/fsdp/unit_layout.hpp>

#include <algorithm>
#include <optional>
#include <span>
#include <vector>

namespace shardlib::detail {

/// Finds backward passes whose gradients a step must not take, because the engine has left one
/// unfinished, or because it is not clear where one ends and the next begins.
class PassCheck {
 public:
  explicit PassCheck(std::span<UnitLayout const> units) : layouts_{units}, units_(units.size()) {}

  /// A forward pass is what shows that the next backward is of another micro-batch.
  void note_forward(std::size_t unit) {
    forwarded_ = !forwarded_ || forwarded_ == unit ? unit : several;
  }

  /// `repeated` is set if the only sign of a new round is that this unit has a second backward.
  void begin_round(std::optional<std::size_t> repeated) {
    earlier_ = find();
    // The forward of that unit alone may be a recomputation, unless its backward closed the pass.
    is_in_doubt_ =
        repeated && (!forwarded_ || (forwarded_ == repeated && last_finished_ != repeated));
    for (UnitState& unit : units_) unit = {.was_visited = unit.is_visited};
  }

  void finish(std::size_t unit) {
    units_[unit].is_visited = true;
    units_[unit].is_abandoned = false;
    forwarded_.reset();
    last_finished_ = unit;
  }

  void abandon(std::size_t unit) { units_[unit].is_abandoned = true; }

  void clear() {
    std::ranges::fill(units_, UnitState{});
    earlier_ = {};
    is_in_doubt_ = false;
  }

  /// Whether the current round threw before it had finished any unit.
  [[nodiscard]] bool is_void() const {
    return std::ranges::any_of(units_, &UnitState::is_abandoned) &&
           std::ranges::none_of(units_, &UnitState::is_visited);
  }

  /// @throws UsageError that names a unit.
  void require_sound() const {
    auto const [fault, unit] = find();
    if (fault == Fault::unfinished) {
      throw UsageError("the backward of unit ", quote(layouts_[unit].name()),
                       " threw, so a micro-batch lacks some of its gradients. Call `discard`.");
    }
    if (fault == Fault::none) return;
    throw UsageError(
        "some unit has had two backwards where ", quote(layouts_[unit].name()),
        " has had one, so they may be of one micro-batch or of two. Call begin_backward_pass for "
        "each micro-batch, and keep a unit that is used twice open "
        "around the others. Call `discard` to go on.");
  }

 private:
  static constexpr std::size_t several = ~std::size_t{0};

  enum class Fault : std::uint8_t { none, unfinished, ambiguous };
  struct Finding {
    Fault fault = Fault::none;
    std::size_t unit = 0;
  };
  /// Whether the unit had a backward in the last round, has had one in this, or threw in it.
  struct UnitState {
    bool was_visited = false;
    bool is_visited = false;
    bool is_abandoned = false;
  };

  /// The first fault of the rounds so far, if the current one were to end here.
  [[nodiscard]] Finding find() const {
    for (std::size_t unit = 0; earlier_.fault == Fault::none && unit < units_.size(); ++unit) {
      if (units_[unit].is_abandoned) return {Fault::unfinished, unit};
      if (is_in_doubt_ && units_[unit].is_visited != units_[unit].was_visited)
        return {Fault::ambiguous, unit};
    }
    return earlier_;
  }

  std::span<UnitLayout const> layouts_;
  std::vector<UnitState> units_;
  /// The first fault of the rounds that have ended.
  Finding earlier_;
  /// The unit whose forward has run since the last backward, or `several`.
  std::optional<std::size_t> forwarded_;
  std::size_t last_finished_ = 0;
  /// The current round must visit the units that the last one did.
  bool is_in_doubt_ = false;
};

}  // namespace shardlib::detail
