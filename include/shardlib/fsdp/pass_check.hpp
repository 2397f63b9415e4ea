#pragma once

#include <shardlib/fsdp/flat_layout.hpp>

#include <span>
#include <vector>

namespace shardlib::detail {

/// Finds backward passes whose gradients a step must not take, because the engine has left one
/// unfinished, or because it is not clear where one ends and the next begins.
class PassCheck {
 public:
  explicit PassCheck(std::span<FlatLayout const> units) : layouts_{units}, units_(units.size()) {}

  /// A forward pass is what shows that the next backward is of another micro-batch.
  void note_forward() { has_seen_forward_ = true; }
  /// It is `guessed` if the only sign of it is that a unit has come round again.
  void begin_round(bool is_guessed);
  void finish(std::size_t unit);
  void abandon(std::size_t unit) { units_[unit].is_abandoned = true; }
  void clear();

  /// Whether the current round threw before it had finished any unit.
  [[nodiscard]] bool is_void() const;

  /// @throws UsageError that names a unit.
  void require_sound() const;

 private:
  enum class Fault : std::uint8_t { none, unfinished, ambiguous };
  struct Finding {
    Fault fault = Fault::none;
    std::size_t unit = 0;
  };
  struct UnitState {
    bool was_visited = false;
    bool is_visited = false;
    bool is_abandoned = false;
  };

  /// Of the rounds so far, if the current one ends here.
  [[nodiscard]] Finding find() const;

  std::span<FlatLayout const> layouts_;
  std::vector<UnitState> units_;
  Finding earlier_;
  bool has_seen_forward_ = false;
  /// The current round must visit the units that the last one did.
  bool is_in_doubt_ = false;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/fsdp/pass_check.ipp>
#endif
